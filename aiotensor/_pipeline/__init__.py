"""Pipelines. `description` builds a list of `stages`, which are plain data. `planning` settles
them for one run, and `running` runs them.

Stages meet only through channels. A sync stage has threads and an async one has tasks, so items
pass between sync stages without the loop, and go on doing so while the consumer keeps it busy.
"""
