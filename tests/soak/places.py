"""What the churn's loops share: some things for the whole run, and some for one phase."""

import collections
import concurrent.futures
import contextlib

import anyio.from_thread
import torch

import aiotensor
from tests.helpers import full
from tests.soak.operations import pipelines, serving, streaming, workers

THREADS = {"MainThread", "aiotensor-worker", "aiotensor-batcher", "host"}  # that outlast a phase


@contextlib.contextmanager
def for_the_run():
    """These are entered on a loop of their own, which is otherwise idle."""
    workers_stream = torch.cuda.Stream()
    blocks = {
        "worker": aiotensor.Worker(stream=workers_stream),
        "batcher": aiotensor.Batcher(serving.model),
        "echo": aiotensor.Batcher(serving.echo, max_size=3),
        "records": serving.records_batcher(),
        "streamer": aiotensor.StreamBatcher(streaming.step, max_size=8, release=streaming.release),
        "decoder": streaming.Decoder().batcher(),
    }
    with (
        anyio.from_thread.start_blocking_portal(name="host") as host,
        contextlib.ExitStack() as stack,
    ):
        for block in blocks.values():
            stack.enter_context(host.wrap_async_context_manager(block))
        yield blocks | {
            "streams": [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()],
            "workers_stream": workers_stream,
            "rows": serving.rows_batcher(),
        }


@contextlib.contextmanager
def for_a_phase(lasting, has_graph):
    """Calls take another way while any graph exists, so some phases have none."""
    graph = workers.Echo() if has_graph else None
    if graph:  # its first call must be alone
        anyio.run(_call_once, graph)
    with lasting["rows"], concurrent.futures.ThreadPoolExecutor(4) as threads:
        yield lasting | {
            "graph": graph,
            "threads": threads,
            "loader": pipelines.in_processes(),
            "shared": collections.deque(maxlen=1),
            "versions": collections.deque(maxlen=4),
        }


async def _call_once(graph):
    await aiotensor.run_in_worker(graph, full(0))
