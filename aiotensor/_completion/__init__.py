"""The one-shot outcome of a piece of work, and the threads that deliver it."""
