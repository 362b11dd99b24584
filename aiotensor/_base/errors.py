"""The library's exceptions."""

import contextlib


class DeviceError(RuntimeError):
    """The device faulted, as it does after an illegal address or a device-side assertion.

    On CUDA that is permanent: every later wait raises it too, until the process is restarted.

    Example:
        try:
            y = await aiotensor.ready(model(x))
        except aiotensor.DeviceError:
            raise SystemExit("the GPU needs a new process")
    """

    __module__ = "aiotensor"


class ClosedError(RuntimeError):
    """The object was closed, or was inherited through a fork, or the interpreter is exiting.

    Example:
        async with aiotensor.Worker() as worker:
            pass
        with contextlib.suppress(aiotensor.ClosedError):
            await worker.run(model, x)
    """

    __module__ = "aiotensor"


class OverloadedError(RuntimeError):
    """A batcher's queue is full, so the request was not accepted, and may be tried again.

    A stream or a session raises it too, when it passes its `max_buffer`.

    Example:
        async with aiotensor.Batcher(list, max_queue=64) as batcher:
            try:
                y = await batcher.submit(x)
            except aiotensor.OverloadedError:
                status = 503
    """

    __module__ = "aiotensor"


class BatchError(RuntimeError):
    """A request failed along with the others of its batch, and the error may be about any of them.

    The text names only that error's type, so it is safe to show to a client. The error itself is
    the `__cause__`, and may quote another caller's input.

    Example:
        async with aiotensor.Batcher(list) as batcher:
            try:
                y = await batcher.submit(x)
            except aiotensor.BatchError as error:
                print("for the log:", error.__cause__)
    """

    __module__ = "aiotensor"


def add_note(error: BaseException, note: str) -> None:
    """Adds `note` to the error's message, unless it is there already."""
    with contextlib.suppress(Exception):  # a frozen dataclass takes none
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
