"""Hooks into what happens, a timeline of it, and a detector for calls that block the loop."""

from aiotensor._observing.detector import detect_blocking
from aiotensor._observing.timeline import record
from aiotensor._reporting.hooks import Span, subscribe

__all__ = ["Span", "detect_blocking", "record", "subscribe"]
