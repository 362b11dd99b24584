"""`Doorbell`: lets a thread sleep until another wakes it, or until a time-out."""

from aiotensor._base._core import Mailbox

_LONGEST_SLEEP = 3600.0  # seconds


class Doorbell:
    """A ring is remembered until the next sleep. Any thread or finalizer may ring.

    A `queue.SimpleQueue` will not do. On Python 3.11, its `get` can sleep for good if the
    thread is held up past a short time-out.
    """

    def __init__(self) -> None:
        self._mailbox = Mailbox(watchable=False)

    def ring(self) -> None:
        self._mailbox.post(0)

    def sleep(self, timeout: float) -> None:
        """It may return early. The caller then looks for whatever a ring could stand for."""
        self._mailbox.wait(min(timeout, _LONGEST_SLEEP))
        self.clear()

    def clear(self) -> None:
        """Forgets the rings so far, for a caller that is about to look without sleeping."""
        self._mailbox.take()
