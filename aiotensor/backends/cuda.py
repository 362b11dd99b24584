"""NVIDIA devices, through the native core."""

import torch

from aiotensor import _core
from aiotensor._threads import LINGER
from aiotensor.backends._streams import MAX_EVENTS, Lane, StreamBackend


class CudaBackend(StreamBackend):
    def __init__(self) -> None:
        """Raises RuntimeError if this is not NVIDIA's CUDA, or its driver cannot be opened."""
        if torch.version.hip or not torch.version.cuda:  # ROCm calls its devices "cuda" too
            raise RuntimeError("this build of torch is not for NVIDIA's CUDA")
        _core.open_driver()
        super().__init__("cuda")
        self._devices: dict[int, _core.Device] = {}

    def _device(self, index: int) -> _core.Device:
        return self._devices.get(index) or self._devices.setdefault(index, _core.Device(index))

    def _open_lane(self, stream: torch.Stream) -> Lane:
        handle = as_cuda_stream(stream).cuda_stream
        return self._device(stream.device_index).lane(handle, MAX_EVENTS, LINGER)

    def _new_stream(self, index: int) -> torch.Stream:
        # One from torch's pool could be the user's too.
        return torch.cuda.get_stream_from_external(self._device(index).new_stream(), index)

    def _exchange_capture_mode(self, mode: int) -> int:
        return _core.exchange_capture_mode(mode)


def as_cuda_stream(stream: torch.Stream) -> torch.cuda.Stream:
    """A generic stream has no handle, and CUDA's own events do not work with it."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
