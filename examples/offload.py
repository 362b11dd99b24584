"""One training step of a transformer, with its activations on the device and then on the host."""

import argparse
import contextlib

import torch

import aiotensor


def step(device: str, context: contextlib.AbstractContextManager[object]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 8, 1024, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).to(device)
    batch = torch.randn(4 if device == "cpu" else 128, 256, 256, device=device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with context:
        loss = model(batch).sin().mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    if device == "cuda":
        print(f"peak device memory: {torch.cuda.max_memory_allocated() >> 20} MiB")
    return [gradient.cpu() for gradient in gradients]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device, saved = parser.parse_args().device, aiotensor.offload()
    torch.testing.assert_close(step(device, contextlib.nullcontext()), step(device, saved))
    print(f"gradients match; {saved.stats()}")
