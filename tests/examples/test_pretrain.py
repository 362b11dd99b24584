"""examples/pretrain.py. Only the killed job has processes of its own, which are slow to start."""

import contextlib
import gzip
import re
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from examples import pretrain
from tests.children import ROOT

pytestmark = [pytest.mark.timeout(120), pytest.mark.example]

CLEAN = '{"text": "caf\u00e9"}\n{"text": "two\u2028lines"}\n'.encode()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the example's command line on sample shards, and returns what it prints."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["pretrain.py", "web", "code", *args])
        pretrain.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    run("--write-samples")
    return run


def steps_in(output):
    found = re.findall(r"step (\d+): batch (\w+), loss (\S+)\n", output)
    return [(int(step), batch) for step, batch, _ in found], [float(loss) for *_, loss in found]


def killed_on_two_ranks():
    """Returns what the job printed. It has far too many steps to end by itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", ROOT / "examples/pretrain.py"]
    command += ["web", "code", "--checkpoint=lm.pt", "--save-every=5", "--steps=1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            output = "".join(job.stdout.readline() for _ in range(13))
        finally:
            ranks = psutil.Process(job.pid).children()
            for process in [*ranks, job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        assert len(ranks) == 2
        return output + job.stdout.read()


def test_a_job_killed_on_two_ranks_resumes_on_one_with_the_same_batches(run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before, losses_before = steps_in(killed_on_two_ranks())
    saved = torch.load("lm.pt")["step"]
    assert 10 <= saved <= len(before)

    steps = f"--steps={len(before) + 15}"
    after, losses_after = steps_in(run(steps, "--checkpoint=lm.pt"))
    whole, losses = steps_in(run(steps))
    assert len({batch for _, batch in whole}) == len(before) + 15
    assert before == whole[: len(before)]
    assert after == whole[saved:]
    assert losses_before[:saved] + losses_after == pytest.approx(losses, abs=0.01)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", b"\xef\xbb\xbf" + CLEAN),
        ("crlf.jsonl", CLEAN.replace(b"\n", b"\r\n")),
        ("blank lines.jsonl", b"\n" + CLEAN.replace(b"\n", b"\n \n")),
        ("no final newline.jsonl", CLEAN.rstrip()),
        ("packed.jsonl.gz", gzip.compress(CLEAN, mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_of_a_shard_gives_the_same_tokens(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    [shard] = pretrain.find_shards(tmp_path)
    expected = [[*text.encode(), pretrain.END] for text in ("caf\u00e9", "two\u2028lines")]
    assert list(pretrain.read_shard(tmp_path, shard)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', ", column 10: not JSON"),
        (b'{"body": "words"}', ": expected an object"),
        (b'{"text": null}', ": expected an object"),
        (b'{"text": "caf\xe9"}', ": not UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, message, run, tmp_path):
    for shard in (tmp_path / "code").iterdir():
        shard.unlink()
    (tmp_path / "code/bad.jsonl").write_bytes(CLEAN + line)
    with pytest.raises(SystemExit, match=f"^code/bad.jsonl, line 3{message}"):
        run()


def test_a_folder_with_nothing_to_read_is_named(run, tmp_path):
    shards = list((tmp_path / "code").iterdir())
    for shard in shards:
        shard.write_text("\n")
    with pytest.raises(SystemExit, match="the shards in code have no text"):
        run()
    for shard in shards:
        shard.unlink()
    with pytest.raises(SystemExit, match="code is not a folder with"):
        run()


@pytest.mark.parametrize("write", [lambda path: path.touch(), lambda path: torch.save({}, path)])
def test_an_empty_or_foreign_checkpoint_is_named_and_left_alone(write, run, tmp_path):
    write(tmp_path / "lm.pt")
    content = (tmp_path / "lm.pt").read_bytes()
    with pytest.raises(SystemExit, match=r"lm\.pt is not a checkpoint of this example"):
        run("--checkpoint=lm.pt")
    assert (tmp_path / "lm.pt").read_bytes() == content


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ("notes/lm.pt", "^cannot make the folder for the checkpoint: .*notes"),
        ("notes/run/lm.pt", "^cannot make the folder for the checkpoint: .*notes"),
        ("web", "^web is not a checkpoint of this example"),
        ("", r"^\. is not a checkpoint of this example"),
        ("lm.pt", r"^lm\.pt cannot be written"),
    ],
)
def test_a_misplaced_checkpoint_gets_a_plain_message(checkpoint, message, run, tmp_path):
    (tmp_path / "notes").touch()
    (tmp_path / "lm.pt.partial").mkdir()  # unlike a read-only folder, this stops root too
    with pytest.raises(SystemExit, match=message):
        run("--steps=1", f"--checkpoint={checkpoint}")


def test_a_checkpoint_gets_its_folder(run):
    run("--steps=1", "--checkpoint=runs/first/lm.pt")
    assert torch.load("runs/first/lm.pt")["step"] == 1


def test_a_checkpoint_of_other_shards_is_refused(run, tmp_path):
    run("--steps=1", "--checkpoint=lm.pt")
    (tmp_path / "web/web-0.jsonl").unlink()
    with pytest.raises(SystemExit, match=r"lm\.pt does not fit these shards"):
        run("--steps=2", "--checkpoint=lm.pt")


def test_samples_never_replace_a_folder(run):
    with pytest.raises(SystemExit, match="web exists already"):
        run("--write-samples")


def test_a_folder_for_samples_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(pretrain.BadInput, match=r"^cannot make the folder for the samples.*notes"):
        pretrain.write_samples({"web": tmp_path / "notes/web"})
