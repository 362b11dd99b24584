"""Counter back ends on the official clients, which are imported on first use.

A counter does not say whether it only rises, so each is exported as a gauge.
"""

import importlib
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from aiotensor._tracing.registry import Read


def _client(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this back end needs: pip install 'aiotensor[{extra}]'") from error


class _Exporter:
    _FORBIDDEN: str

    def __init__(self) -> None:
        self._counters: dict[str, tuple[str, Read]] = {}  # by the exported name

    def register_counter(self, key: str, read: Read, /) -> None:
        name = self._name(key)
        if (owner := self._counters.setdefault(name, (key, read))[0]) != key:
            raise ValueError(f"{key!r} and {owner!r} would both be exported as {name}: rename one")
        self._counters[name] = key, read

    def unregister_counter(self, key: str, /) -> None:
        if self._counters.get(name := self._name(key), (None,))[0] == key:
            del self._counters[name]

    def _name(self, key: str) -> str:
        name = re.sub(self._FORBIDDEN, "_", key)
        return name if name[0].isalpha() else f"counter_{name}"


class PrometheusBackend(_Exporter):
    """Shows the counters in `registry`, or in prometheus_client's default one."""

    __module__ = "aiotensor.counters"
    _FORBIDDEN = r"[^a-zA-Z0-9_]"

    def __init__(self, registry: Any = None) -> None:
        super().__init__()
        self._core = _client("prometheus_client.core", "prometheus")
        (self._core.REGISTRY if registry is None else registry).register(self)

    def collect(self) -> Iterator[Any]:
        for name, (key, read) in self._counters.copy().items():
            if (value := read()) is not None:
                yield self._core.GaugeMetricFamily(name, key, value)


class OpenTelemetryBackend(_Exporter):
    """Shows the counters through `meter`, or through one from the global provider."""

    __module__ = "aiotensor.counters"
    _FORBIDDEN = r"[^-a-zA-Z0-9_./]"

    def __init__(self, meter: Any = None) -> None:
        super().__init__()
        self._api = _client("opentelemetry.metrics", "opentelemetry")
        self._meter = self._api.get_meter("aiotensor") if meter is None else meter
        self._instruments: dict[str, object] = {}  # which cannot be removed, and so are reused

    def register_counter(self, key: str, read: Read, /) -> None:
        super().register_counter(key, read)
        if (name := self._name(key)) not in self._instruments:
            callbacks = [partial(self._observe, name)]
            self._instruments[name] = self._meter.create_observable_gauge(name, callbacks)

    def _name(self, key: str) -> str:
        return super()._name(key).lower()  # its names ignore case

    def _observe(self, name: str, options: object) -> list[Any]:
        counter = self._counters.get(name)
        value = counter and counter[1]()
        return [] if value is None else [self._api.Observation(value)]
