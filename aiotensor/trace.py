"""Hooks into what happens, a timeline of it, and a detector for calls that block the loop."""

from aiotensor._tracing.detector import detect_blocking
from aiotensor._tracing.hooks import Span, subscribe
from aiotensor._tracing.timeline import record

__all__ = ["Span", "detect_blocking", "record", "subscribe"]
