from tests.children import ROOT
from tests.mutants.guards import GUARDS


def test_each_guard_is_in_the_source_once():
    texts = [(path, text) for path, guards in GUARDS.items() for text, *_ in guards]
    assert [pair for pair in texts if (ROOT / pair[0]).read_text().count(pair[1]) != 1] == []
