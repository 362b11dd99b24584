import pytest

from tests.backends.peer import Peer


@pytest.fixture(scope="module")
def idle_peer():
    peer = Peer()
    yield peer
    peer.close()


@pytest.fixture
def peer(idle_peer):
    return idle_peer.start()
