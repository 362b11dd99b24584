"""`Batcher` and `StreamBatcher`, which share `base`. A request goes through these files in turn:

- `batcher` or `stream_batcher` checks it.
- `request_queue` keeps it, and `selection` chooses the batch that it goes in.
- `runner` or `stream_runner` has `calling` call the user's function, and `results` splits what that
  returns.
- `responder` takes its result back to its loop. A stream's outputs go through `stream_outputs`.
"""
