"""The example servers, over real sockets on 127.0.0.1."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import openai
import pytest
import torch
import uvicorn
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

import aiotensor
from examples import embedding_server, token_server
from tests.children import ROOT
from tests.cudasim import SIMULATED
from tests.helpers import PATIENCE, eventually

pytestmark = [pytest.mark.timeout(300), pytest.mark.example]

DEVICE = "cuda" if torch.cuda.is_available() and not SIMULATED else "cpu"
EMBED = "/v1/embeddings"


@contextlib.contextmanager
def command(name):
    """The example as its own process. Gives that and its port."""
    args = [sys.executable, ROOT / "examples" / name, "--port", "0", "--device", DEVICE]
    with subprocess.Popen(args, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as p:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in p.stderr)
            yield p, int(next(filter(None, matches))[1])
        finally:
            p.kill()


@contextlib.contextmanager
def serving(app):
    """An app on a thread of this process, where a test can hold its model."""
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="error", ws="none"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield server.servers[0].sockets[0].getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()


def send(port, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3 * PATIENCE)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    return connection


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def embedder():
    return embedding_server.Embedder(DEVICE)


class Held:
    """An embedder that waits to be released, fails on the word "poison", and counts its texts."""

    def __init__(self, embedder, **options):
        self.embedder, self.texts, self.release = embedder, 0, threading.Event()
        self.batcher = embedding_server.make_batcher(self, options.get("max_queue", 1024))
        self.app = embedding_server.make_app(embedder, self.batcher, options.get("timeout", 60))

    def __call__(self, texts):
        self.texts += len(texts)
        assert self.release.wait(PATIENCE)
        if self.embedder.tokenize(["poison"])[0] in texts:
            raise RuntimeError("poisoned")
        return self.embedder(texts)

    def occupy(self, port):
        first = send(port, EMBED, {"input": "first"})
        eventually(lambda: self.texts)
        return first


def test_the_openai_client_gets_sentence_transformers_vectors_and_sigterm_drains():
    from sentence_transformers import SentenceTransformer

    texts = ["a", "Die Straße 🙂", "What a fine day it is.", "word " * 254, "[PAD] x"]
    expected = SentenceTransformer(embedding_server.MODEL, device="cpu").encode(texts)
    with command("embedding_server.py") as (process, port):
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
            for options in ({}, {"encoding_format": "float"}):
                reply = client.embeddings.create(input=texts, model="all-MiniLM-L6-v2", **options)
                np.testing.assert_allclose(
                    [row.embedding for row in reply.data], expected, atol=1e-4
                )
            with pytest.raises(openai.BadRequestError, match="input 1 has 257 tokens"):
                client.embeddings.create(input=["a", "word " * 255], model=embedding_server.MODEL)

        # The server asks for the body once its handler has started, and gets it after the signal.
        body = json.dumps({"input": texts}).encode()
        head = f"POST {EMBED} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n"
        with socket.create_connection(("127.0.0.1", port)) as raw, raw.makefile("rb") as reader:
            raw.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
            assert b"100 Continue" in reader.readline()
            process.send_signal(signal.SIGTERM)
            assert any("Shutting down" in line for line in process.stderr)
            raw.sendall(body)
            assert len(json.loads(reader.read().rpartition(b"\r\n\r\n")[2])["data"]) == len(texts)
        assert "Application shutdown complete" in process.stderr.read()


def test_bad_input_is_a_client_error(embedder):
    with serving(Held(embedder).app) as port:
        for body, status, message in [
            (b"{", 400, "body: Invalid JSON"),
            (b'{"input": "\\ud800"}', 400, "body: Invalid JSON"),
            ({}, 400, "input: Field required"),
            ({"input": [1, 2]}, 400, "valid string"),
            ({"input": []}, 400, "1 to 256 texts"),
            ({"input": ["a"] * 257}, 400, "1 to 256 texts"),
            ({"input": ""}, 400, "empty"),
            ({"input": "word " * 5000}, 400, "5002 tokens"),
            ({"input": "a", "dimensions": 64}, 400, "dimensions"),
            ({"input": "a", "model": "other"}, 404, "only model"),
            ({"input": "a" * (1 << 20)}, 413, "over 1048576 bytes"),
        ]:
            code, text = answer(send(port, EMBED, body))
            assert (code, message in json.loads(text)["error"]["message"]) == (status, True), text


def test_clients_that_leave_while_queued_are_not_computed(embedder):  # scenario 23
    model = Held(embedder)
    with serving(model.app) as port:
        first = model.occupy(port)
        clients = [send(port, EMBED, {"input": f"text {i}"}) for i in range(96)]
        eventually(lambda: model.batcher.stats().queued == 96)
        for client in clients:
            client.close()
        eventually(lambda: model.batcher.stats().cancelled == 96)
        model.release.set()
        assert answer(first)[0] == 200
    assert model.texts == 1


def test_overload_and_a_poisonous_text(embedder):
    model = Held(embedder, max_queue=3)
    with serving(model.app) as port:
        clients = [model.occupy(port)]
        clients += [send(port, EMBED, {"input": text}) for text in ("good", "poison", "fine")]
        eventually(lambda: model.batcher.stats().queued == 3)
        assert answer(send(port, EMBED, {"input": "more"}))[0] == 503
        model.release.set()
        assert [answer(client)[0] for client in clients] == [200, 200, 500, 200]


def test_a_missed_deadline(embedder):
    model = Held(embedder, timeout=0.05)
    with serving(model.app) as port:
        assert answer(send(port, EMBED, {"input": ["a", "b"]}))[0] == 504
        model.release.set()


def test_an_isolated_endpoint_keeps_its_parameters():
    app = FastAPI()

    @app.post("/{number}")
    @aiotensor.isolated
    async def endpoint(number: int, query: token_server.Query) -> list:
        with torch.no_grad():
            return [number, query.prompt, await aiotensor.run_in_worker(torch.is_grad_enabled)]

    with serving(app) as port:
        assert answer(send(port, "/3", {"prompt": "a"})) == (200, '[3,"a",false]')


@pytest.fixture(scope="module")
def writer():
    return token_server.Writer(DEVICE)


def test_the_stream_is_the_models_own_text(writer):
    prompt = "日本語の文章です。日本"
    tokens = torch.tensor([writer.tokenizer.encode(prompt).ids], device=DEVICE)
    expected = writer.model.generate(tokens, max_new_tokens=20, do_sample=False)[
        0, tokens.shape[1] :
    ]
    with command("token_server.py") as (_, port):
        query = {"prompt": prompt, "max_tokens": 20, "temperature": 0}
        *events, last = re.findall(r"data: (.*)\n\n", answer(send(port, "/generate", query))[1])
        for bad in ({"prompt": ""}, {"prompt": "a b", "max_tokens": 1023}, {"prompt": "\ud800"}):
            assert answer(send(port, "/generate", bad))[0] in (400, 422)
    text = "".join(json.loads(event)["text"] for event in events)
    assert (len(events) > 5, last) == (True, "[DONE]")
    assert text == writer.tokenizer.decode(expected.tolist()).rstrip("\ufffd")


def test_generation_stops_when_the_client_leaves(writer, monkeypatch):
    def step(*args):
        steps.append(torch.is_inference_mode_enabled())
        if len(steps) == 3:
            assert ended.wait(PATIENCE)
        return real_step(*args)

    async def events(*args):
        try:
            async for event in real_events(*args):
                yield event
        finally:
            ended.set()

    steps, ended, real_step, real_events = [], threading.Event(), writer.step, writer.events
    monkeypatch.setattr(writer, "step", step)
    monkeypatch.setattr(writer, "events", events)
    with serving(token_server.make_app(writer)) as port:
        client = send(port, "/generate", {"prompt": "Once", "max_tokens": 500, "temperature": 0})
        with contextlib.closing(client), client.getresponse() as response:
            assert response.readline().startswith(b"data: ")
            eventually(lambda: len(steps) == 3)
        assert ended.wait(PATIENCE)
    assert steps == [True] * 3


def test_metrics(embedder):
    model = Held(embedder)
    model.release.set()
    with serving(model.app) as port:
        assert answer(send(port, EMBED, {"input": ["a", "b"]}))[0] == 200
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/metrics")
        families = text_string_to_metric_families(answer(connection)[1])
    values = {family.name: family.samples[0].value for family in families}
    assert values["aiotensor_batcher_Held_completed"] == 2
