"""What would go wrong because stages run ahead on threads, and is right in a plain loop.

- `buffers.py`: a stage refills one buffer. `parts.py` finds and copies the memory in a result,
  and `async_items.py` guards an async iterator.
- `datasets.py`: several threads use one dataset's file.
- `draws.py`: a stage and the consumer draw from one random generator.
- `positions.py`: two runs read a source that has one position. `hugging_face.py` copies one kind.
- `training.py`: a stage holds training state, which would be ahead of the consumer.

A guard watches a stage's first few results. If it finds nothing, it leaves the path of the items.
"""
