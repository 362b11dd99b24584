"""Runs every Python block of the README and the docs, and checks their links."""

import ast
import asyncio
import contextlib
import inspect
import os
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import aiotensor
from tests.children import ROOT
from tests.cudasim import SIMULATED
from tests.helpers import full
from tests.layers import SIZE, chain
from tests.project import public_api

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
TRAINERS = ROOT / "docs/trainers.md"  # tests/trainers runs its blocks, with the frameworks loaded


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    if page not in (TUTORIAL, TRAINERS)
    for number, code in enumerate(blocks_of(page), 1)
}
FIRST_EXAMPLE = BLOCKS.pop("README-1")  # it takes no name for granted


def on_the_device():
    """What the blocks take for granted. The models only copy, as the simulator can."""
    x, graph = full(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        static_output = x.clone()
    return {
        **dict.fromkeys(["send", "report"], id),
        "model": torch.clone,
        "device": "cuda",
        "dataset": torch.utils.data.TensorDataset(torch.ones(40, 2), torch.ones(40)),
        "train_step": lambda x, y: (x.clone(), y.clone()),
        "x": x,
        "graph": graph,
        "static_output": static_output,
        "side": torch.cuda.Stream(),
        "prepare_next_request": tuple,
        "paths": range(40),
        "decode": partial(full, device="cpu"),
        "main": partial(aiotensor.ready, x),
        "serve": partial(aiotensor.ready, x),
        "sessions": [],
        "prefill": lambda sequences: [0] * len(sequences),
        "step": lambda sequences: [sequence.steps for sequence in sequences],
    }


def with_an_optimizer():
    model = torch.nn.Linear(2, 2).cuda()
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def with_fastapi():
    from fastapi import FastAPI, HTTPException
    from pydantic import create_model

    return on_the_device() | {
        "contextlib": contextlib,
        "FastAPI": FastAPI,
        "HTTPException": HTTPException,
        "Query": create_model("Query", x=list[float]),
        "app": FastAPI(),
        "embed": list,
    }


def with_autograd():
    def model(x):
        return SimpleNamespace(mean=lambda: SimpleNamespace(backward=backward(chain(3, id, x))))

    def backward(y):
        return partial(y.backward, full(1, SIZE))

    return {"model": model, "batch": full(0, SIZE).requires_grad_()}


def with_xla():
    import torch_xla  # noqa: F401

    return {"model": torch.tanh, "x": torch.ones(2).to("xla")}


def with_gloo():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return {"dist": dist, "grad": torch.ones(2)}


def post(names, path, body):
    from fastapi.testclient import TestClient

    with TestClient(names["app"]) as client:
        return client.post(path, json=body).json()


def get(names, path):
    from fastapi.testclient import TestClient

    with TestClient(names["app"]) as client:
        return client.get(path).text


def post_to_flask(names):
    with names["batcher"]:
        return names["app"].test_client().post("/embed", json=[2]).json == [2]


# For each block that is not simply run on a device: its mark, its names, and what must then hold.
SPECIAL = {
    "backends-1": ("xla", with_xla, None),
    "backends-2": ("example", with_gloo, None),
    "offloading-1": ("cuda", with_autograd, lambda names: names["saved"].stats().downloads == 2),
    "transfers-3": ("cuda", with_an_optimizer, lambda _: torch.load("checkpoint.pt")["model"]),
    "serving-1": ("cuda", with_fastapi, lambda names: post(names, "/embed", [2]) == [2]),
    "serving-2": ("cuda", on_the_device, post_to_flask),
    "serving-3": ("example", dict, lambda names: list(map(len, names["frames"])) == [3, 2]),
    "streaming-3": (
        "cuda",
        with_fastapi,
        lambda names: get(names, "/count?start=4") == "4\n5\n6\n",
    ),
    "modes-2": ("cuda", with_fastapi, lambda names: post(names, "/classify", {"x": [2]}) == [2]),
}


def run_block(folder, key):
    os.chdir(folder)
    _, given, holds = SPECIAL.get(key, ("cuda", on_the_device, None))
    names = {"aiotensor": aiotensor, "asyncio": asyncio, "torch": torch}
    names |= given()
    code = compile(BLOCKS[key], key, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(rest := eval(code, names)):
        asyncio.run(rest)
    assert holds is None or holds(names)
    print("ran to its end")


@pytest.mark.parametrize(
    "key",
    [pytest.param(k, marks=getattr(pytest.mark, SPECIAL.get(k, ["cuda"])[0])) for k in BLOCKS],
)
def test_a_block_runs(key, child, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ran = child(run_block, str(tmp_path), key, quiet=False)
    assert "ran to its end" in ran.stdout
    assert "Traceback" not in ran.stderr


def paste_the_first_example():
    if SIMULATED:  # which has no arithmetic
        torch.cuda.is_available = bool
    names = {}
    exec(FIRST_EXAMPLE, names)
    print(names["model"](torch.ones(4, device=names["device"])).tolist())


@pytest.mark.example
def test_the_first_example_runs_as_pasted(child):
    awaited, blocking = child(paste_the_first_example).stdout.splitlines()
    assert awaited == blocking


def follow_the_tutorial():
    if SIMULATED:  # which has no arithmetic
        torch.cuda.is_available = bool
    names = {}
    for code in blocks_of(TUTORIAL):
        trains = "for epoch in" in code
        if trains:
            names["student"].reset_parameters()
        exec(code, names)
        if "@app.post" in code:
            expected = names["model"](torch.arange(4.0, device=names["device"])).tolist()
            assert post(names, "/predict", [0, 1, 2, 3]) == pytest.approx(expected, abs=1e-3)
            print("served")
        if trains:
            assert names["student"].weight[0].tolist() == pytest.approx([1] * 4, abs=0.02)
            print("trained")


@pytest.mark.example
def test_every_step_of_the_tutorial_works(child):
    words = child(follow_the_tutorial, quiet=False).stdout.split()
    assert words.count("served") == words.count("trained") == 3


def run_the_docstrings_examples(folder):
    os.chdir(folder)
    for name, _, docstring in public_api.entries():
        names = {"aiotensor": aiotensor, "asyncio": asyncio, "contextlib": contextlib}
        names |= {"torch": torch, "model": torch.clone, "device": "cuda", "x": full(1)}
        code = compile(public_api.example(docstring), name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        asyncio.run(evaluate(code, names))
        with open("ran.txt", "a") as ran:  # not stdout, where an example's callback may be printing
            print(name, file=ran)


async def evaluate(code, names):
    if inspect.iscoroutine(rest := eval(code, names)):
        await rest


@pytest.mark.cuda
def test_the_docstrings_examples_run(child, tmp_path):
    ran = child(run_the_docstrings_examples, str(tmp_path), quiet=False)
    assert (tmp_path / "ran.txt").read_text().split() == [name for name, *_ in public_api.entries()]
    assert "Traceback" not in ran.stderr


@pytest.mark.parametrize("entry", list(public_api.entries()), ids=lambda entry: entry[0])
def test_a_public_name_has_an_example_and_its_arguments(entry):
    _, call, docstring = entry
    assert public_api.example(docstring)
    parameters = re.findall(r"[(,] ?\*?(\w+)", call)
    assert [each for each in parameters if f"\n    {each}:" not in docstring] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: aiotensor\.(\w+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(aiotensor.__all__)
