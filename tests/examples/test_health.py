"""What the example servers' `/health` says about the device."""

import torch
from fastapi import FastAPI

import aiotensor
from examples import web
from tests.examples.servers import get, serving
from tests.helpers import full


def app(hung_after=60):
    app = FastAPI()
    web.add_health_check(app, aiotensor.Batcher(list).stats, "cuda", hung_after)
    return app


def check_after_a_fault():
    with serving(app()) as port:
        assert get(port, "/health")[0] == 200
        torch._assert_async(full(0, 1))
        status, body = get(port, "/health")
    assert status == 503
    assert "the device has faulted" in body


def test_a_fault_fails_it(route, child):
    child(check_after_a_fault, quiet=False)


def test_a_device_that_does_not_answer_fails_it(hold):
    with serving(app(hung_after=0.05)) as port:
        hold()
        status, body = get(port, "/health")
    assert status == 503
    assert "the device does not answer" in body
