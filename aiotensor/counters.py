"""Counters: each is a key and a callback, which is called only when someone reads it."""

from aiotensor._observing.exporters import OpenTelemetryBackend, PrometheusBackend
from aiotensor._reporting.registry import add_backend, register, snapshot

__all__ = ["OpenTelemetryBackend", "PrometheusBackend", "add_backend", "register", "snapshot"]
