"""The waits, keep-alives and capture guards, by file.

Each is its text, what to put in its place, and the test file, perhaps with a `-k` word, that
then fails.
"""

# fmt: off
GUARDS = {
    "aiotensor/backends/_streams.py": [
        ("event.wait(relay.stream)", "pass", "ready"),
        ("[*leaves, *also_held]", "[*also_held]", "ready"),
        ("[*leaves, *also_held]", "[*leaves]", "transfers"),
        ("part.record_stream(stream)", "pass", "transfers"),
        ("mark_fragile(part)", "pass", "process -k fault"),
        ("self._lock, self.relaxed():", "self._lock:", "capture"),
    ],
    "aiotensor/backends/__init__.py": [
        ("queue.place((x,))", "queue.place(())", "ready"),
    ],
    "aiotensor/backends/accelerator.py": [
        (" or self._never_late:", ":", "driver"),
        ("raise Capturing", "pass", "capture"),
        ("self._backend.relaxed(), contextlib", "contextlib", "capture"),
        ("with self._backend.relaxed():\n                return", "if True:\n                return", "capture"),
        ("with self._backend.relaxed():\n            while", "if True:\n            while", "capture"),
        ("if self.capturing():\n                self._serve_soon", "if False:\n                self._serve_soon", "capture"),
    ],
    "aiotensor/backends/distributed.py": [
        ("_finish(join(backend.place(streams, None)))", "pass", "distributed"),
        ("_finish(join(backend.place(streams, None, [tensor])))", "pass", "distributed"),
        ("_finish(self._place_value(future.value(), stream))", "pass", "distributed"),
    ],
    "aiotensor/backends/futures.py": [
        ("[self._place_value(value, None)]", "[]", "ready"),
        ("parts.append(self._place_value(value, stream))", "pass", "ready"),
    ],
    "aiotensor/_calls.py": [
        ("block([inputs.latch, self._marker.latch])", "pass", "worker"),
        ("follow([outputs])", "follow([])", "worker"),
    ],
    "aiotensor/_markers.py": [
        ("dispatcher().add(self.latch, new_token(), let_go)", "pass", "ready"),
        ("leak(list(held))", "pass", "process -k fault"),
        ("        _keep_fragile()\n", "", "process -k fault"),
        ("after_fork(_keep_fragile)", "", "process -k fork"),
    ],
    "aiotensor/_copies.py": [
        ("queue.refuse_capture()", "pass", "capture"),
        ("with backend.relaxed():", "if True:", "capture"),
    ],
    "aiotensor/_staging.py": [
        ("block([marker.latch])", "pass", "transfers"),
        ("[*pieces, *also_held]", "[*also_held]", "transfers"),
        ("mark_fragile(self._buffer)", "pass", "process -k fault"),
    ],
    "aiotensor/_download.py": [
        ("submit(job, after=queued)", "submit(job)", "transfers"),
        ("wait(queued, {})", "wait(join([]), {})", "transfers"),
        ("join([others, guard(", "join([guard(", "distributed"),
        ("return tensor.clone()", "return tensor", "transfers"),
    ],
    "aiotensor/_upload.py": [
        ("backends.place(sources)", "READY", "transfers"),
        ("queue.refuse_capture()", "pass", "capture"),
        ("return self._copied", "return READY", "transfers"),
        ("pieces, self._sources)", "pieces)", "transfers"),
        ("hand_over(tensor, callers_stream)", "pass", "transfers"),
        ("mark_fragile(source)", "pass", "process -k fault"),
    ],
    "aiotensor/_worker.py": [
        ("event.wait(stream)", "pass", "worker"),
        ("if _torch.is_pinned(t)]", "if False]", "worker"),
        (".leaves, *self._inputs]", ".leaves]", "worker"),
        ("leaves.append(self._stream)", "pass", "worker"),
        ("hand_over_nest(result, self._callers_stream)", "pass", "worker"),
    ],
    "aiotensor/_pipeline/devices.py": [
        ("drive(wait(backends.place(unmoved), None))", "pass", "pipeline_devices"),
        ("finish(job.prepare())", "job.prepare()", "pipeline_devices"),
        ("job.settle(None)", "pass", "pipeline_devices"),
        ("job.settle(result)", "job.settle(None)", "pipeline_devices"),
    ],
    "aiotensor/_pipeline/running.py": [
        ("hand_over_nest(item, stream)", "pass", "pipeline_devices"),
    ],
    "aiotensor/_serving/batcher.py": [
        ("written.latch.status != DONE", "False", "batcher_devices"),
        ("if self._threaded or not s.stream_id else None", "", "batcher_devices"),
        ("hand_over_nest(outcome, stream)", "pass", "batcher_devices"),
    ],
    "aiotensor/_serving/engine.py": [
        ("await wait(landing, None)", "pass", "batcher_devices"),
        ("while self._landing:", "while False:", "batcher_devices"),
        ("await wait(readable, None)", "pass", "batcher_devices"),
        ("job.settle(None)", "pass", "batcher_devices"),
    ],
    "aiotensor/_offload/hooks.py": [
        (" or queue.lane.capturing()", "", "offload"),
    ],
    "aiotensor/_offload/parcel.py": [
        ("self.join(side)", "pass", "offload"),
        ("after.join(side)", "pass", "offload"),
        ("{self.stream, *owners}", "{*owners}", "offload"),
        ("{self.stream, *owners}", "{self.stream}", "offload"),
        ("self._upload.join(stream)", "pass", "offload"),
        ("backend.place([side], None, [held])", "pass", "offload"),
        ("hand_over(tensor, stream)", "pass", "offload"),
        ("mark_fragile(self._host)", "pass", "process -k fault"),
        (" or queue.lane.capturing()", "", "offload"),
    ],
    "csrc/cuda.cpp": [
        ("mode_ = kCaptureModeRelaxed", "mode_ = 0", "capture"),
        ("max_events = Lane::kNeverLate", "max_events += 0", "driver"),
    ],
    "csrc/lane.cpp": [
        ("if (!capturing && unrecorded_", "if (unrecorded_", "capture"),
    ],
    "csrc/module.cpp": [
        ("if (self->capturing()) throw Capturing();", "", "capture"),
    ],
}
