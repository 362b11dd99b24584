"""Runs a transformer beside a heartbeat task, first blocking the loop and then awaiting."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import torch

import aiotensor

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
layer = torch.nn.TransformerEncoderLayer(d_model=512, nhead=8, batch_first=True)
model = torch.nn.TransformerEncoder(layer, num_layers=6).eval().requires_grad_(False).to(device)


async def blocking(batch: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = model(batch.to(device))
    return output.cpu()


async def awaited(batch: torch.Tensor) -> torch.Tensor:
    batch = await aiotensor.to_device(batch, device)
    output: torch.Tensor = await aiotensor.run_in_worker(model, batch)
    return await aiotensor.to_host(output)


async def measure(
    infer: Callable[[torch.Tensor], Awaitable[torch.Tensor]], batches: list[torch.Tensor]
) -> list[torch.Tensor]:
    stalls, outputs = [], []

    async def heartbeat() -> None:
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            stalls.append(time.perf_counter() - due)

    await infer(batches[0])  # warms up
    beating, start = asyncio.create_task(heartbeat()), time.perf_counter()
    for batch in batches:
        await asyncio.sleep(0.002)  # the next request arrives
        outputs.append(await infer(batch))
    total = time.perf_counter() - start
    beating.cancel()
    print(f"{infer.__name__:10}{max(stalls) * 1e3:12.1f} ms{total:10.2f} s")
    return outputs


async def main() -> None:
    batches = [torch.randn(8 if device.type == "cpu" else 256, 128, 512) for _ in range(8)]
    print(f"{len(batches)} batches through a 6-layer transformer on {device}\n")
    print(f"{'':10}{'longest stall':>15}{'total':>12}")
    torch.testing.assert_close(await measure(blocking, batches), await measure(awaited, batches))


if __name__ == "__main__":
    asyncio.run(main())
