"""Hooks and counters. The layers above report to them, and `_observing` listens."""
