"""Turns a finished fence into a resumed task or a callback. Start reading at `ready.py`."""
