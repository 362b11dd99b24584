"""The batcher. `backlog` decides who shares a batch, `engine` runs it, and `results` splits it."""
