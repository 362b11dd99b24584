"""The waits, keep-alives and capture guards. Each is `Guard(where, edit, tests)`.

where: The function that has the guard, as `Class.method` or `function`. It is searched for in the
    whole package, so it needs its module in front only if that leaves two targets. A class or a
    module will do too.
edit: How to take the guard out: see python_edits.py and cpp_edits.py. Name functions, attributes
    and parameters, but no local variable.
tests: The file whose CUDA tests then fail, as `ready` for test_ready.py. With ` -k word` after it,
    the tests that have that word in their name, whether or not they use CUDA.
"""

from tests.mutants.cpp_edits import ReplaceCpp
from tests.mutants.mutant import Guard
from tests.mutants.python_edits import Drop, DropItem, Force, Replace, ReplaceArgument

FAULT = "process -k fault"

COMPLETIONS = [
    Guard("DeviceCompletion._abandon", Drop("dispatcher"), "ready"),
    Guard("completion._release", Drop("leak"), FAULT),
    Guard("_release", Drop("_leak_tracked"), FAULT),
    Guard("completion", Drop("after_fork", "_leak_tracked"), "process -k fork"),
]

STREAMS = [
    Guard("FencedStream.place", ReplaceArgument("DeviceCompletion", 2, "()"), "ready"),
    Guard("FencedStream.place", Force("may_block_the_loop", False), "full_queue"),
    Guard("fence_cuda_tensor", Replace("other_writer", "None"), "allocations"),
    Guard("StreamBackend.place", Replace("fence_other_writers", "[]"), "allocations"),
    Guard("StreamBackend.fence_other_writers", Replace("_fence_any_writer", "[]"), "allocations"),
    Guard("Allocations._is_current", Replace("_ids_of", "snapshot.ids"), "allocations"),
    Guard("was_waited_for", Force("_version", True), "allocations"),
    Guard("fence_cuda_tensor", Force("foreign_context", False), "contexts"),
    Guard("StreamBackend.place", DropItem("leaves"), "ready"),
    Guard("StreamBackend.place", DropItem("also_held"), "worker"),
    Guard("StreamBackend._fence_each", Replace("_relay_stream", "None"), "contexts"),
    Guard("StreamBackend.require_shareable_streams", Force("foreign_context", False), "contexts"),
    Guard("StreamBackend.require_shared_events", Force("takes_primary_events", False), "contexts"),
    Guard("StreamBackend._relay_event", DropItem("relaxed"), "capture"),
    Guard("StreamBackend._relay_stream", Replace("_depends_on_context", "False"), "contexts"),
    Guard("Relays._place", Drop("wait"), "ready"),
    Guard("record_stream", Drop("record_stream"), "transfers"),
    Guard("record_stream", Drop("leak_after_fault"), FAULT),
    Guard("record_stream_in_nest", Replace("next", "None"), FAULT),
]

PORTABLE_WAITER = [
    Guard("PortableStreamWaiter.place", Force("_never_late", False), "driver -k per_thread"),
    Guard("PortableStreamWaiter.place", Drop("Capturing"), "capture"),
    Guard("PortableStreamWaiter.poll", DropItem("relaxed"), "capture"),
    Guard("PortableStreamWaiter._is_idle", DropItem("relaxed"), "capture"),
    Guard("PortableStreamWaiter._record_late", Replace("capturing", "False"), "capture"),
]

COLLECTIVES_AND_FUTURES = [
    Guard("DistributedBackend._wait_through_streams", Drop("block_on"), "distributed"),
    Guard("DistributedBackend._place_tensor", Drop("block_on", "place"), "distributed"),
    Guard("DistributedBackend._place_future", Drop("block_on"), "distributed"),
    Guard("DistributedBackend._place_future", Force("_hides_device_work", False), "nccl"),
    Guard("DistributedBackend._place_nccl", Replace("is_completed", "True"), "nccl"),
    Guard("DistributedBackend._place_nccl", Replace("watchdog_result.done", "False"), "nccl"),
    Guard("FuturesBackend._fence_value", DropItem("_place_value"), "ready"),
    Guard("FuturesBackend._fence_value", Drop("_place_value", "stream"), "ready"),
]

WORKERS = [
    Guard("Call.execute", Drop("block"), "worker"),
    Guard("Call.execute", ReplaceArgument("follow", 0, "[]"), "worker"),
    Guard("Job.execute", Replace("settle", "READY"), "pipeline_devices -k call_that_raises"),
    Guard("UserCall.__init__", Drop("require_shareable_streams"), "contexts"),
    Guard("UserCall.__init__", Drop("share_waits"), "distributed -k wait_inside_a_call"),
    Guard("UserCall.prepare", Force("is_cpu", False), "worker"),
    Guard("UserCall.prepare", DropItem("_bound_arguments"), "worker"),
    Guard("UserCall.run", Drop("raise_if_faulted"), FAULT),
    Guard("UserCall.execute_async", Drop("settle"), "batcher_devices"),
    Guard("UserCall._fence", ReplaceArgument("place_leaves", "also_held", "()"), "worker"),
    Guard("UserCall._fence", ReplaceArgument("fence_cuda_tensor", 1, "()"), "worker"),
    Guard("UserCall.settle", Force("_fences_result", False), "pipeline_devices"),
    Guard("UserCall._fence", Drop("append", "_stream"), "worker"),
    Guard("UserCall.settle", Drop("adopt_results"), "worker"),
    Guard("UserCall._follow_the_caller", Drop("order_after"), "allocations"),
    Guard("UserCall.prepare", Replace("fence_other_writers", "[]"), "allocations"),
]

CUDA_GRAPHS = [
    Guard("_watch_trees", Drop("before_tree_run"), "graphs"),
    Guard("_Call.finish", Replace("output_addresses", "lambda _: ()"), "graphs"),
    Guard("_Call.finish", Force("_may_be_static", False), "hand_captured_graphs"),
    Guard("Turn._wait_for", Replace("_running_blocker", "None"), "graphs -k take_turns"),
    Guard("Memory.follow_last_use", Drop("wait"), "graphs -k take_turns"),
    Guard("Memory.mark_use", Drop("record"), "graphs -k take_turns"),
]

PIPELINES = [
    Guard("_move", Drop("wait"), "pipeline_devices"),
    Guard("devices._launch", Force("block", False), "pipeline_devices"),
    Guard("Items._follow_the_consumer", Drop("record_stream_in_nest"), "pipeline_devices"),
    Guard("SourceReader._read", Replace("map", "[]"), "pipeline_shared_sources -k overtake"),
    Guard("SourceReader._read_async", Drop("wait"), "pipeline_shared_sources -k taken_over"),
    Guard("Cursor._take_snapshot", Force("_turn", False), "pipeline_shared_sources -k meanwhile"),
]

BATCHERS = [
    Guard("StreamRunner._read_oldest", Drop("wait"), "stream_batcher"),
    Guard("take_results", DropItem("reading"), "allocations"),
    Guard("BatcherBase._add", Force("DONE", False), "batcher_devices"),
    Guard("Batcher._unwrap", Drop("adopt_results"), "batcher_devices"),
    Guard("Caller._wait_for_pinned", Drop("wait"), "batcher_devices"),
    Guard("Caller.run", Force("_unread_outputs", False), "batcher_devices"),
    Guard("Caller.run", Replace("prepare", "READY"), "batcher_devices -k pinned_item"),
    Guard("Feeder._collated", Force("_are_pageable", True), "batcher_feeding -k pinned_item"),
    Guard("Session._add", Force("on_other_streams", False), "sessions"),
]

TRANSFERS = [
    Guard("Copying.__enter__", Drop("refuse_capture"), "capture"),
    Guard("Copying.__enter__", Replace("CAPTURE_MODE_RELAXED", "0"), "capture"),
    Guard("_pin_slab", DropItem("relaxed"), "capture"),
    Guard("Transfer.result", Drop("wait"), "transfers"),
    Guard("_LargeDownload._queue_reads", ReplaceArgument("fence", 0, "[]"), "transfers"),
    Guard("_LargeDownload._queue_reads", Replace("reading", "span('', [])"), "allocations"),
    Guard("_LargeDownload.start", Replace("place_leaves", "READY"), "distributed"),
    Guard("small._read", ReplaceArgument("place", 0, "()"), "transfers"),
    Guard("small._read", Force("may_have_company", False), "allocations"),
    Guard("small._read", Replace("capturing", "False"), "capture"),
    Guard("start_small_upload", Force("DONE", False), "transfers"),
    Guard("start_small_upload", Drop("hand_over"), "transfers"),
    Guard("_LargeUpload.start", Replace("place", "READY"), "transfers"),
    Guard("_LargeUpload.start", Drop("refuse_capture"), "capture"),
    Guard("_LargeUpload._move_all", Drop("hand_over"), "transfers"),
    Guard("TorchCopier._copy_chunk", Drop("block_on"), "transfers -k portable"),
]

OFFLOAD = [
    Guard("Offload._storage_for", Force("capturing", False), "offload"),
    Guard("SideStreamCopy.__init__", Drop("_event.make_wait"), "offload"),
    Guard("SideStreamCopy.__init__", Drop("after.make_wait"), "offload"),
    Guard("SideStreamCopy.__init__", Drop("place"), "offload"),
    Guard("SideStreamCopy.release_memory", Drop("make_wait"), "offload"),
    Guard("Offload._pack", Drop("record_stream"), "offload"),
    Guard("OffloadedStorage.start_download", Force("capturing", False), "offload"),
    Guard("OffloadedStorage.start_download", Drop("leak_after_fault"), FAULT),
    Guard("OffloadedStorage.view", Drop("make_wait"), "offload"),
    Guard("OffloadedStorage.view", Drop("record_stream"), "offload"),
]

CORE = [
    Guard("class Scope", ReplaceCpp("kCaptureModeRelaxed", "0"), "capture"),
    Guard("Device::waiter", ReplaceCpp("StreamWaiter::kNeverLate", "max_events"), "driver"),
    Guard("StreamWaiter::recorder_visit", ReplaceCpp("stream_->capturing()", "false"), "capture"),
    Guard(
        "StreamWaiter::place",
        ReplaceCpp("pollers_.poller->add(shared_from_this())", ""),
        "polling -k blocked_loop",
    ),
    Guard("class Staging", ReplaceCpp("note(wait_for(slot.copied))", ""), "transfers"),
    Guard("bind_finalizers", ReplaceCpp("copier.has_faulted()", "false"), FAULT),
    Guard("bind_cuda", ReplaceCpp("throw Capturing()", "{}"), "capture"),
]

GUARDS = [
    *COMPLETIONS,
    *STREAMS,
    *PORTABLE_WAITER,
    *COLLECTIVES_AND_FUTURES,
    *WORKERS,
    *CUDA_GRAPHS,
    *PIPELINES,
    *BATCHERS,
    *TRANSFERS,
    *OFFLOAD,
    *CORE,
]
