import contextlib
import dataclasses
import os
import threading

import anyio
import pytest

from aiotensor import Batcher, BatcherStats, counters, pipeline, ready
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, eventually, full, turns


def own(prefix="test"):
    return {key: value for key, value in counters.snapshot().items() if key.startswith(prefix)}


class Listener:
    def __init__(self):
        self.readers = {}

    def register_counter(self, key, read):
        self.readers[key] = read

    def unregister_counter(self, key):
        del self.readers[key]


def test_a_counter_is_read_on_demand_and_its_key_is_unique():
    values = [2.5, 1]
    with counters.register("test", values.pop) as handle:
        with pytest.raises(ValueError, match="'test' exists"):
            counters.register("test", int)
        assert [own(), own()] == [{"test": 1}, {"test": 2.5}]
    with counters.register("test", int):
        assert (handle.cancel(), own()) == (False, {"test": 0})
    assert own() == {}


def test_a_back_end_hears_of_present_and_future_counters():
    listener = Listener()
    with counters.register("test.early", lambda: 1), counters.add_backend(listener):
        with counters.register("test.late", lambda: 2):
            early, late = listener.readers["test.early"], listener.readers["test.late"]
            assert (early(), late()) == (1, 2)
        assert (late(), "test.late" in listener.readers) == (None, False)
    assert listener.readers == {}


def test_cancelling_waits_for_a_read_in_progress():
    def callback():
        reading.set()
        assert release.wait(PATIENCE)
        order.append("read")
        return 1

    reading, release, order = threading.Event(), threading.Event(), []
    handle = counters.register("test", callback)
    threads = [threading.Thread(target=counters.snapshot)]
    threads.append(threading.Thread(target=lambda: order.append(handle.cancel())))
    threads[0].start()
    assert reading.wait(PATIENCE)
    threads[1].start()
    threads[1].join(0.1)  # a cancel that did not wait would be over
    counters.register("test.other", int).cancel()
    release.set()
    for thread in threads:
        thread.join()
    assert order == ["read", True]


def test_a_callback_may_cancel_itself():
    handle = counters.register("test", lambda: handle.cancel())
    assert [own(), own()] == [{"test": 1}, {}]


def test_failures_are_logged_and_spare_the_others(caplog):
    broken, working = Listener(), Listener()
    broken.readers = None
    with (
        counters.add_backend(broken),
        counters.add_backend(working),
        counters.register("test.raises", lambda: 1 / 0),
        counters.register("test.text", str),
        counters.register("test.fine", int),
    ):
        assert (own(), "test.fine" in working.readers) == ({"test.fine": 0}, True)
    assert all(text in caplog.text for text in ("'test.raises'", "not str", "in a back end"))
    caplog.clear()


@pytest.mark.parametrize(
    "call",
    [
        lambda: counters.register("", int),
        lambda: counters.register("test", 3),
        lambda: counters.register("test", anyio.sleep),
        lambda: counters.add_backend(Listener),
        lambda: counters.add_backend(print),
    ],
)
def test_a_wrong_argument_fails_at_once(call):
    with pytest.raises(TypeError, match=r"must be|cannot be|is an object with"):
        call()


def count_natively():
    def native():
        names = ("pending_waits", "finished_waits", "pooled_events", "waiter_threads", "wake_ups")
        return [counters.snapshot()[f"aiotensor.{name}"] for name in names]

    async def main():
        t, gate = full(1), Gate()
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(lambda: ready(t))
            with anyio.move_on_after(0.01):
                await ready(t)
            assert native() == [4, 0, 0, 1, 0]  # the fourth keeps the cancelled wait's tensor
            if (pid := os.fork()) == 0:
                os._exit(any(native()))
            assert os.waitpid(pid, 0)[1] == 0  # noqa: ASYNC222
            gate.open()

    anyio.run(main)
    eventually(lambda: native()[:4] == [0, 4, 4, 0])
    assert native()[4] >= 2


@pytest.mark.parametrize("route", ["native"], indirect=True)
def test_the_cores_counters(route, child):
    child(count_natively, quiet=False)


@pytest.mark.anyio
async def test_batchers_and_pipelines_are_counted_while_open():
    before = set(counters.snapshot())
    async with Batcher(list) as batcher, pipeline("a".split).batch(2) as items:
        await batcher.submit(await anext(items))
        await turns()
        values = own("aiotensor")
    fields = [field.name for field in dataclasses.fields(BatcherStats)] + ["fill", "padding_waste"]
    keys = {key for key in values if key.startswith("aiotensor.batcher.")}
    assert keys == {f"aiotensor.batcher.list.{field}" for field in fields}
    assert values["aiotensor.batcher.list.completed"] == 1
    assert values["aiotensor.pipeline.2_consumer.items"] == 1
    assert values["aiotensor.pipeline.1_batch.busy"] > 0
    assert set(counters.snapshot()) == before


def test_pipelines_that_overlap_share_their_counters():
    before = set(own("aiotensor.pipeline"))
    with contextlib.ExitStack() as old:
        next(old.enter_context(pipeline(range(3))))
        keys = set(own("aiotensor.pipeline"))
        with pipeline(range(3)) as new:
            old.close()
            next(new)
            values = own("aiotensor.pipeline")
    assert (set(values), values["aiotensor.pipeline.1_consumer.items"]) == (keys, 2)
    assert set(own("aiotensor.pipeline")) == before


def test_prometheus(caplog):
    import prometheus_client
    from prometheus_client.parser import text_string_to_metric_families

    def scrape():
        text = prometheus_client.generate_latest(registry).decode()
        return {f.name: f.samples[0].value for f in text_string_to_metric_families(text)}

    registry = prometheus_client.CollectorRegistry()
    with counters.add_backend(counters.PrometheusBackend(registry)):
        with counters.register("test.a b", lambda: 3), counters.register("9é", lambda: 0.5):
            counters.register("test_a_b", int).cancel()
            assert (scrape()["test_a_b"], scrape()["counter_9_"]) == (3, 0.5)
        assert ("test_a_b" in scrape(), "aiotensor_wake_ups" in scrape()) == (False, True)
    assert (scrape(), "both be exported as test_a_b" in caplog.text) == ({}, True)
    caplog.clear()


def test_opentelemetry():
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    def collect():
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [p.value for m in scope.metrics if m.name == "test.a" for p in m.data.data_points]

    reader = InMemoryMetricReader()
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("test")
    with counters.add_backend(counters.OpenTelemetryBackend(meter)):
        for value in (0, 2):
            with counters.register("test.a", lambda value=value: value):
                assert collect() == [value]
            assert collect() == []


def test_a_later_opentelemetry_back_end_on_one_meter_exports_too():
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    reader = InMemoryMetricReader()
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("app")
    for value in (1, 2):
        backend = counters.OpenTelemetryBackend(meter)
        with counters.add_backend(backend), counters.register("app.runs", value.__int__):
            [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        [metric] = [metric for metric in scope.metrics if metric.name == "app.runs"]
        assert [point.value for point in metric.data.data_points] == [value]


def test_prometheus_finds_a_counter_by_name_while_it_exists():
    import prometheus_client

    def scrape():
        return prometheus_client.generate_latest(registry.restricted_registry(["app_runs"]))

    registry = prometheus_client.CollectorRegistry()
    for _ in range(2):
        with counters.add_backend(counters.PrometheusBackend(registry)):
            with counters.register("app.runs", lambda: 3):
                assert scrape().endswith(b"\napp_runs 3.0\n")
            assert scrape() == b""
