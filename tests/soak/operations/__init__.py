"""What the churn does. Each operation checks its own outcome, and `number` is its alone.

An operation is `async def operation(number, chance, place)`. `chance` is its own generator, and
`place` has what it shares with other tasks and loops, which `tests.soak.places` makes.
"""

from tests.soak.operations import modes, pipelines, serving, streaming, transfers, waiting, workers

# These start no task and own no thread, so they may be left on a loop that is closed under them.
ABANDONABLE = {
    waiting.wait: 300,
    waiting.wait_for_a_side_stream: 40,
    waiting.share_a_fence: 50,
    waiting.call_back: 50,
    modes.await_in_blocks: 30,
    modes.await_isolated: 15,
    transfers.download: 60,
    transfers.upload: 40,
    transfers.read_from_a_side_stream: 25,
    transfers.move_an_object: 15,
    transfers.download_views: 10,
    transfers.take_a_snapshot: 10,
    workers.call_a_worker: 35,
    workers.call_with_a_side_streams_tensor: 10,
    workers.step_a_generator: 5,
    workers.replay_a_graph: 10,
    serving.request: 170,
    serving.request_many: 15,
    serving.request_a_row: 25,
    serving.request_a_record: 15,
    serving.call_from_a_thread: 10,
    serving.replace_the_function: 3,
    streaming.stream: 25,
    streaming.stream_after_start: 12,
    streaming.converse: 10,
}
WEIGHTS = ABANDONABLE | {
    workers.open_a_worker: 2,
    serving.enter_again: 1,
    streaming.submit_ahead: 3,
    pipelines.run_a_pipeline: 1,
    pipelines.compose: 1,
    pipelines.resume: 1,
    pipelines.load_in_processes: 1,
}
