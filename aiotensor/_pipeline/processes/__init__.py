"""`map(processes=True)`. Read the files in this order:

1. `mapping.py` deals the items to the workers in chunks, and passes on their results.
2. `worker.py` starts and stops one process, and has what runs inside it.
3. `link.py` carries the items and the results. `columns.py` is a shortcut for a batch's rows.
4. `arena.py` is the shared memory through which their tensors and arrays pass.
"""
