"""Counter back ends for Prometheus and OpenTelemetry. Each imports its client when it is made.

There is no lock here. The registry makes its changes one at a time, under its own lock. A reader,
which may be on any thread, takes a copy of a family's entries in one atomic step.
"""

import importlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

from aiotensor._reporting.histogram import Listener
from aiotensor._reporting.registry import Read
from aiotensor._reporting.series import Metric, Reading, Series, add

_MOST_REMEMBERED = 1024  # closed series, in each family


def _import_client(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this back end needs: pip install 'aiotensor[{extra}]'") from error


class _Entry(NamedTuple):
    series: Series
    earlier: Reading  # what closed series of the same key had counted
    users: int  # how many back ends show it


class _Family:
    """The series of one metric, under the name that they are exported as.

    A series goes when its batcher or pipeline closes, and a new one of the same key may come before
    the next scrape, as in each epoch. The new one goes on from the old one's total, since the
    monitoring system would see one series that fell.
    """

    def __init__(self, name: str, metric: Metric) -> None:
        self.name = name
        self.metric = metric
        self.entries: dict[str, _Entry] = {}  # by key
        self._former: dict[str, _Entry] = {}  # by key, oldest first

    def add(self, series: Series) -> None:
        key = series.key
        entry = self.entries.get(key)
        if entry is None or entry.series is not series:  # a fork drops a series without a word
            entry = _Entry(series, self._earlier_total(series), 0)
            self._on_arrival(series)
        self.entries[key] = entry._replace(users=entry.users + 1)

    def remove(self, key: str) -> None:
        entry = self.entries[key]
        if entry.users > 1:
            self.entries[key] = entry._replace(users=entry.users - 1)
            return
        self._former[key] = self.entries.pop(key)
        if len(self._former) > _MOST_REMEMBERED:
            del self._former[next(iter(self._former))]
        self._on_departure(entry.series)

    def readings(self) -> Iterator[tuple[dict[str, str], Reading]]:
        """The labels and the value of each series."""
        for series, earlier, _ in list(self.entries.values()):
            if (reading := series.read()) is not None:
                yield series.labels, add(earlier, reading)

    def _earlier_total(self, series: Series) -> Reading:
        former = self._former.pop(series.key, None)
        if former is None:
            return series.zero
        if former.series is series:  # it was the back end that went and came back
            return former.earlier
        return add(former.earlier, former.series.highest)

    def _on_arrival(self, series: Series) -> None:
        pass

    def _on_departure(self, series: Series) -> None:
        pass


class _Exporter:
    """Puts each counter in the family of its metric."""

    _EXPORTS_HISTOGRAMS = True  # the registry looks for this

    def __init__(self, families: dict[str, _Family]) -> None:
        self._families = families  # by the exported name
        self._family_of: dict[str, _Family] = {}  # by key

    def register_counter(self, key: str, read: Read, /) -> None:
        series = read if isinstance(read, Series) and read.key == key else _as_gauge(key, read)
        if not series.metric.is_exported:
            return
        name = self._exported_name(series.metric)
        family = self._families.get(name)
        if family is not None and family.metric != series.metric and family.entries:
            other = next(iter(family.entries))
            raise ValueError(f"{key!r} and {other!r} would both be exported as {name}: rename one")
        if family is None or family.metric.kind != series.metric.kind:
            family = self._families[name] = self._make_family(name, series.metric)
        family.metric = series.metric
        family.add(series)
        self._family_of[key] = family

    def unregister_counter(self, key: str, /) -> None:
        if key in self._family_of:  # it may have been refused
            self._family_of.pop(key).remove(key)

    def _exported_name(self, metric: Metric) -> str:
        raise NotImplementedError

    def _make_family(self, name: str, metric: Metric) -> _Family:
        raise NotImplementedError


def _as_gauge(key: str, read: Any) -> Series:
    """For a counter that a user's own back end has wrapped or renamed, and hands on to ours."""
    series = Series(key, Metric(key, "gauge", description=key), {})
    series.add_source(None, read)
    return series


def _legal_name(name: str, forbidden: str) -> str:
    """`forbidden` matches a character that a name cannot have."""
    name = re.sub(forbidden, "_", name)
    return name if name[0].isalpha() else f"counter_{name}"


class PrometheusBackend(_Exporter):
    """Shows the counters and histograms to Prometheus. Pass it to `add_backend`.

    Times have buckets from 100 µs to 100 s, in steps of 1, 2.5 and 5, and sizes have the powers of
    two up to 4,096. Your own counters are gauges, with `_` for each character that a name cannot
    have. The totals of each metric's last 1,024 closed series are kept, in case they come back.

    Args:
        registry: A `prometheus_client.CollectorRegistry`. By default, the client's global one.

    Raises:
        ImportError: The `prometheus` extra is not installed.

    Example:
        import prometheus_client

        registry = prometheus_client.CollectorRegistry()
        with aiotensor.counters.add_backend(aiotensor.counters.PrometheusBackend(registry)):
            print(prometheus_client.generate_latest(registry).decode())
    """

    __module__ = "aiotensor.counters"

    # The clients are optional, so a user's type checker may not find their types. Hence `Any`.
    def __init__(self, registry: Any = None) -> None:
        super().__init__({})
        self._client = _import_client("prometheus_client.core", "prometheus")
        self._registry = self._client.REGISTRY if registry is None else registry

    def _exported_name(self, metric: Metric) -> str:
        unit = {"s": "_seconds", "1": "_ratio"}.get(metric.unit, "")
        total = "_total" if metric.kind == "total" else ""
        return _legal_name(metric.name, r"[^a-zA-Z0-9_]") + unit + total

    def _make_family(self, name: str, metric: Metric) -> _Family:
        return _Collector(name, metric, self._client, self._registry)


class _Collector(_Family):
    """A family, as prometheus_client wants it. It is in the registry while it has a series."""

    def __init__(self, name: str, metric: Metric, client: ModuleType, registry: Any) -> None:
        super().__init__(name, metric)
        self._client = client
        self._registry = registry

    def describe(self) -> list[Any]:
        """A registry finds a metric by name only if this gave that name when it was added."""
        make = {
            "total": self._client.CounterMetricFamily,
            "gauge": self._client.GaugeMetricFamily,
            "histogram": self._client.HistogramMetricFamily,
        }[self.metric.kind]
        return [make(self.name, self.metric.description)]

    def collect(self) -> list[Any]:
        [family] = self.describe()
        for labels, reading in self.readings():
            if self.metric.kind == "histogram":
                self._add_buckets(family, labels, reading)
            else:
                family.add_sample(self.name, labels, reading[0])
        return [family] if family.samples else []

    def _add_buckets(self, family: Any, labels: dict[str, str], reading: Reading) -> None:
        *counts, total = reading
        bounds = [*(str(float(bound)) for bound in self.metric.bounds), "+Inf"]
        for bound, count in zip(bounds, accumulate(counts), strict=True):
            family.add_sample(f"{self.name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{self.name}_count", labels, sum(counts))
        family.add_sample(f"{self.name}_sum", labels, total)

    def _on_arrival(self, series: Series) -> None:
        if not self.entries:
            self._registry.register(self)

    def _on_departure(self, series: Series) -> None:
        if not self.entries:
            self._registry.unregister(self)


class OpenTelemetryBackend(_Exporter):
    """Shows the counters and histograms to OpenTelemetry. Pass it to `add_backend`.

    The metrics are those of `PrometheusBackend`, with names in lower case and times in the unit
    `s`. A `View` can choose other buckets. OpenTelemetry cannot read buckets when it collects, so
    each value is recorded as it comes, which adds to the cost of every request.

    Args:
        meter: An `opentelemetry.metrics.Meter`. By default, one from the global provider.

    Raises:
        ImportError: The `opentelemetry` extra is not installed.

    Example:
        with aiotensor.counters.add_backend(aiotensor.counters.OpenTelemetryBackend()):
            await aiotensor.ready(model(x))
    """

    __module__ = "aiotensor.counters"

    def __init__(self, meter: Any = None) -> None:
        self._client = _import_client("opentelemetry.metrics", "opentelemetry")
        self._meter = _default_meter() if meter is None else meter
        super().__init__(_families_of_meter.setdefault(self._meter, {}))

    def _exported_name(self, metric: Metric) -> str:
        return _legal_name(metric.name, r"[^-a-zA-Z0-9_./]").lower()  # its names ignore case

    def _make_family(self, name: str, metric: Metric) -> _Family:
        meter, about = self._meter, {"unit": metric.unit, "description": metric.description}
        if metric.kind == "histogram":
            histogram = meter.create_histogram(
                name, explicit_bucket_boundaries_advisory=metric.bounds, **about
            )
            return _Recorder(name, metric, histogram.record)
        family = _Family(name, metric)
        observe = partial(_observe, self._client.Observation, family)
        if metric.kind == "total":
            meter.create_observable_counter(name, [observe], **about)
        else:
            meter.create_observable_gauge(name, [observe], **about)
        return family


def _observe(observation: Callable[..., object], family: _Family, _: object) -> list[object]:
    return [observation(value, labels) for labels, (value,) in family.readings()]


class _Recorder(_Family):
    """OpenTelemetry cannot read a histogram's buckets, so this hands it each value as it comes."""

    def __init__(self, name: str, metric: Metric, record: Callable[..., object]) -> None:
        super().__init__(name, metric)
        self._record = record
        self._listeners: dict[str, Listener] = {}  # by key

    def _on_arrival(self, series: Series) -> None:
        listener = self._listeners[series.key] = partial(self._record_each, series.labels)
        series.listeners.append(listener)

    def _on_departure(self, series: Series) -> None:
        series.listeners.remove(self._listeners.pop(series.key))

    def _record_each(self, labels: dict[str, str], values: Sequence[float]) -> None:
        for value in values:
            self._record(value, labels)


# A meter keeps the first instrument of each name for good, so its back ends share their families.
_families_of_meter: weakref.WeakKeyDictionary[object, dict[str, _Family]]
_families_of_meter = weakref.WeakKeyDictionary()


@cache
def _default_meter() -> Any:
    """Until a provider is set, OpenTelemetry would give a new stand-in for it each time."""
    return _import_client("opentelemetry.metrics", "opentelemetry").get_meter("aiotensor")
