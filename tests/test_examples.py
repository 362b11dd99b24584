"""The examples, run as a user runs them. The models come from the Hugging Face hub."""

import json
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.children import ROOT
from tests.cudasim import SIMULATED

pytestmark = [pytest.mark.timeout(300), pytest.mark.example]

DEVICE = ["--device", "cpu"] if SIMULATED else []  # the simulator has no arithmetic


def run(name, *args, status=0):
    command = [sys.executable, ROOT / "examples" / name, *DEVICE, *args]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == status, result.stderr
    return result


def test_training_lowers_the_loss():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run("train.py").stdout)]
    assert len(losses) == 4
    assert losses[-1] < min(0.15, losses[0] / 2)


def test_classifying_drawn_images_skips_the_corrupt_one():
    result = run("classify_images.py", "--batch-size", "4")
    assert re.findall(r"sample(\d+)\.jpg\t", result.stdout) == [f"{i:03}" for i in range(6)]
    assert re.search(r"skipped .*corrupt\.jpg: .*truncated", result.stderr)
    assert "<- bottleneck" in result.stderr


def test_every_form_of_an_image_gets_the_models_own_answer(tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    grey = np.add.outer(np.arange(300) // 40 * 37, np.arange(400) // 9 * 90).astype(np.uint8)
    grey[:100] = 255
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    (tmp_path / "sub folder").mkdir()
    image.convert("RGB").save(tmp_path / "plain.png")
    image.convert("P").save(tmp_path / "sub folder" / "palette é.GIF")
    image.convert("CMYK").save(tmp_path / "print.tiff")
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    clear = np.dstack([np.where(grey == 255, 0, grey), np.where(grey == 255, 0, 255)])
    Image.fromarray(clear.astype(np.uint8)).save(tmp_path / "clear.png")
    (tmp_path / "notes.txt").write_text("not an image")

    name = "microsoft/resnet-50"
    model = AutoModelForImageClassification.from_pretrained(name)
    with torch.no_grad():
        inputs = AutoImageProcessor.from_pretrained(name)(image.convert("RGB"), return_tensors="pt")
        chance, index = model(**inputs).logits.softmax(dim=1)[0].max(dim=0)
    result = run("classify_images.py", tmp_path)
    answers = [line.split("\t")[1:] for line in result.stdout.splitlines()]
    assert [label for _, label in answers] == [model.config.id2label[int(index)]] * 6
    assert [int(p[:-1]) for p, _ in answers] == pytest.approx([100 * float(chance)] * 6, abs=1)
    assert "notes.txt" in result.stderr


def test_a_missing_folder_is_named(tmp_path):
    assert (
        "absent is not a folder" in run("classify_images.py", tmp_path / "absent", status=2).stderr
    )


def test_two_ranks_learn_the_same_weights(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "examples/distributed.py"]
    result = subprocess.run(torchrun, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    first, second = map(json.loads, re.findall(r"rank \d: (.*)", result.stdout))
    assert first == second == pytest.approx([2, -3, 0.5, 1], abs=0.01)


def test_offloading_changes_no_gradient():
    assert "gradients match" in run("offload.py").stdout
