"""Every Python block of docs/trainers.md runs."""

import pytest

from tests.project.test_docs import TRAINERS, blocks_of

pytestmark = pytest.mark.example

# For each block in turn: an expression, and its value after three epochs of five batches of eight.
OUTCOMES = {
    "lightning": ("trainer.global_step", 15),
    "transformers": ("trainer.state.global_step", 15),
    "accelerate": ("loader.state_dict()['epoch'], accelerator.save_iteration", (3, 9)),
    "formats": ("[len(list(each)) for each in (from_tars, from_stream, from_hdf5)]", [40] * 3),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_a_block_runs(launch, name):
    code = dict(zip(OUTCOMES, blocks_of(TRAINERS), strict=True))[name]
    outcome, expected = OUTCOMES[name]
    assert launch("from_the_docs.run", 1, code=code, outcome=outcome) == [expected]
