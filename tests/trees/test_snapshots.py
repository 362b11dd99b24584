"""A snapshot shares nothing that can be changed with its input."""

import copy
import enum
import types

import numpy as np
import pytest
import torch
from torch import nn

from aiotensor._trees.moving import Move
from aiotensor._trees.nest import Nest
from tests.trees.helpers import CPU, CUDA, move, rows


def test_a_checkpoint_is_not_torn_by_the_next_step():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.5, 0.5))

    def step():
        model(rows()).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2

    step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    expected = copy.deepcopy(state)
    saved = move(state, CPU, snapshot=True, meanwhile=step)
    torch.testing.assert_close(saved["model"], expected["model"])
    torch.testing.assert_close(saved["optimizer"]["state"], expected["optimizer"]["state"])
    [group], [live_group] = saved["optimizer"]["param_groups"], state["optimizer"]["param_groups"]
    assert [group] == expected["optimizer"]["param_groups"]
    assert group["params"] is not live_group["params"]
    assert saved["model"]._metadata == expected["model"]._metadata
    assert saved["model"]._metadata[""] is not state["model"]._metadata[""]


def test_arrays_and_objects_are_copied_and_singletons_are_not():
    class Progress:
        def __init__(self):
            self.history = ([1],)

    kept = [object(), enum.Enum("Mode", "FAST").FAST, print, torch.float32]
    state = types.SimpleNamespace(
        array=np.ones(2), raw=bytearray(1), progress=Progress(), kept=kept
    )
    saved = move(state, CPU, snapshot=True)
    state.array[0] = state.raw[0] = 7
    state.progress.history[0].append(2)
    assert (saved.array.tolist(), saved.raw, saved.progress.history) == ([1, 1], b"\0", ([1],))
    assert list(map(id, saved.kept)) == list(map(id, kept))


def test_a_module_on_the_cpu_is_copied_with_its_gradients():
    model = nn.Linear(2, 2)
    model.bias.grad = torch.ones(2)
    saved = move(model, CPU, snapshot=True, meanwhile=model.bias.grad.zero_)
    assert saved.bias.grad.tolist() == [1, 1]
    assert saved.bias.data_ptr() != model.bias.data_ptr()


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.cuda)])
def test_tied_weights_stay_tied(device):
    weight = rows().to(device)
    state = {"in": weight.detach(), "out": weight.detach(), "row": weight[0]}
    saved = move(state, CPU, snapshot=True)
    assert saved["in"].data_ptr() == saved["out"].data_ptr() != weight.data_ptr()
    assert (saved["out"].tolist(), saved["row"].tolist()) == (rows().tolist(), [0, 1])


@pytest.mark.cuda
def test_a_pinned_tensor_is_left_for_the_caller_to_read():
    pinned = rows().pin_memory()
    plan = Move(Nest([pinned, rows()]), CPU, snapshot=True)
    assert list(map(id, plan.sources)) == [id(pinned)]
