"""The simulator has no arithmetic, so its layers are custom functions that note what they get."""

import torch

from tests.helpers import full

SIZE = 1 << 18  # floats: 1 MiB


class Layer(torch.autograd.Function):
    """Saves its input and any extras, and gives a new tensor that is full of `value`."""

    @staticmethod
    def forward(ctx, x, value, seen, *extras):
        ctx.save_for_backward(x, *extras)
        ctx.seen = seen
        return full(value, SIZE)

    @staticmethod
    def backward(ctx, grad):
        tensors = ctx.saved_tensors
        ctx.seen(*tensors)
        return grad.clone(), None, None, *[None] * (len(tensors) - 1)


def chain(depth, seen, x=None):
    x = full(0, SIZE).requires_grad_() if x is None else x
    for value in range(1, depth + 1):
        x = Layer.apply(x, value, seen)
    return x
