"""The stages that use the device: `to` and `run`."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aiotensor import backends
from aiotensor._core import PENDING
from aiotensor._dispatch import dispatcher, new_token
from aiotensor._loops import drive, wait
from aiotensor._markers import Marker
from aiotensor._modes import Modes
from aiotensor._nest import Nest
from aiotensor._pipeline.channel import Stopped
from aiotensor._pipeline.mapping import Mapper
from aiotensor._pipeline.port import Port
from aiotensor._pipeline.stages import Post
from aiotensor._transfer import check_device, to_device
from aiotensor._worker import UserJob

IN_FLIGHT = 2


def start_moving(device: torch.device | str | int, post: Post) -> None:
    target = check_device(device)

    def move(item: object) -> object:
        # In a list, an item of plain data is passed over as it would be in any nest.
        moved = drive(to_device([item], target))[0]
        # The consumer may be on another stream, and `to_device` waits only for what it moves.
        tensors = Nest([item]).tensors if target.type != "cpu" else []
        if unmoved := [tensor for tensor in tensors if tensor.device == target]:
            drive(wait(backends.place(unmoved), None))
        return moved

    Mapper(post, move, IN_FLIGHT)


def start_running(fn: Callable[[Any], Any], post: Post) -> None:
    modes, crew = Modes(), post.crew

    def finish(marker: Marker) -> None:
        if not crew.block(marker):
            raise Stopped
        if (error := marker.error()) is not None:
            raise error

    def hand_on(port: Port, number: int, marker: Marker, result: object) -> None:
        if crew.stopping:
            return
        if (error := marker.error()) is not None:
            port.outbox.close(number, port.blame(error, number))
        elif port.outbox.put(number, result):
            port.outbox.is_full(result)  # to weigh it

    def launch(port: Port, item: object) -> Marker:
        job: UserJob[object] = UserJob(fn, (item,), None)
        modes.select_streams()
        finish(job.prepare())
        try:
            result = modes.run(job.run)
        except BaseException:
            job.settle(None)  # keeps the input for whatever was launched
            raise
        marker = job.settle(result)
        # This thread may be waiting for the next item by the time that the result is ready.
        deliver = partial(hand_on, port, port.items, marker, result)
        if marker.latch.status == PENDING:
            dispatcher().add(marker.latch, new_token(), deliver)
        else:
            deliver()
        return Marker(latch=marker.latch)  # which does not keep the tensors

    async def body(port: Port) -> None:
        in_flight: deque[Marker] = deque()
        for item in port.read():
            if len(in_flight) == IN_FLIGHT:
                crew.block(in_flight.popleft())
                await port.room()  # which is where a failure stops it
            in_flight.append(launch(port, item))
            port.items += 1
            del item
            await port.room()

    post.spawn(body, threaded=True)
