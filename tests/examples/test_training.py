"""examples/train.py, run as a user runs it."""

import contextlib
import re
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from examples import train
from tests.children import ROOT
from tests.examples.test_examples import run
from tests.helpers import eventually

pytestmark = [pytest.mark.timeout(300), pytest.mark.example]


def command(ranks, checkpoint):
    launcher = []
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [ROOT / "examples/train.py", "--device=cpu", "--epochs=5", "--save-every=7"]
    return [sys.executable, *launcher, *script, "--checkpoint", checkpoint]


def kill_within_an_epoch(ranks, checkpoint):
    with subprocess.Popen(command(ranks, checkpoint), stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline().startswith("epoch 1")
        eventually(lambda: torch.load(checkpoint)["positions"][0]["epoch"] > 0)
        for process in [*psutil.Process(job.pid).children(), job]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.stdout.read()  # which ends when the loader's workers have gone too


def test_training_lowers_the_loss():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run("train.py").stdout)]
    assert len(losses) == 4
    assert losses[-1] < min(0.15, losses[0] / 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_job_resumes_to_the_same_weights(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    whole, resumed = tmp_path / "whole.pt", tmp_path / "resumed.pt"
    subprocess.run(command(ranks, whole), check=True, timeout=120)
    expected = torch.load(whole)

    kill_within_an_epoch(ranks, resumed)
    assert 0 < torch.load(resumed)["schedule"]["last_epoch"] < expected["schedule"]["last_epoch"]
    output = subprocess.check_output(command(ranks, resumed), text=True, timeout=120)
    assert "epoch 1:" not in output
    actual = torch.load(resumed)
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)
    assert actual["positions"] == expected["positions"]


@pytest.mark.parametrize("kind", ["empty", "folder", "another job's"])
def test_a_wrong_checkpoint_gets_a_plain_message(kind, tmp_path):
    path = tmp_path / "run.pt"
    makers = {"empty": path.touch, "folder": path.mkdir}
    makers.get(kind, lambda: torch.save({"weights": 1}, path))()
    with pytest.raises(SystemExit, match="is not a checkpoint of this job"):
        train.Checkpoints(path, {"model": torch.nn.Identity()}).load()


def test_a_checkpoint_that_cannot_be_written_gets_a_plain_message(tmp_path):
    (tmp_path / "run.pt.partial").mkdir()
    with pytest.raises(SystemExit, match=r"run\.pt cannot be written"):
        train.train(torch.device("cpu"), 1, tmp_path / "run.pt", save_every=1)
