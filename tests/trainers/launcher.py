"""Runs a job on one rank or on several, which use gloo on 127.0.0.1.

One process imports the frameworks, and forks each job's ranks. So a job starts at once, and what a
framework keeps in globals reaches neither the next job nor pytest.
"""

import datetime
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

DEADLINE = 50  # seconds, for each rank


def run_job(name, world_size, options):
    """Calls `name(folder, **options)` of the `jobs` package. Returns each rank's result."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(CUDA_VISIBLE_DEVICES="")  # the frameworks would take any device they find
    module, function = name.split(".")
    job = getattr(importlib.import_module(f"tests.trainers.jobs.{module}"), function)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch
    gc.freeze()  # or each rank's collector would walk, and so copy, all the frameworks
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(world_size)]
        ranks = [
            context.Process(target=_be_a_rank, args=(job, folder, options, rank, world_size, end))
            for rank, (_, end) in enumerate(pipes)
        ]
        for process in ranks:
            process.start()
        try:
            return [_result_of(rank, end) for rank, (end, _) in enumerate(pipes)]
        finally:
            for process in ranks:
                process.kill()
                process.join(DEADLINE)


def _result_of(rank, pipe):
    assert pipe.poll(DEADLINE), f"rank {rank} did not finish"
    result, failure = pipe.recv()
    assert failure is None, f"rank {rank} failed:\n{failure}"
    return result


def _be_a_rank(job, folder, options, rank, world_size, pipe):
    try:
        torch.set_num_threads(1)
        if world_size > 1:
            _join(folder, rank, world_size)
        pipe.send((job(Path(folder), **options), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def _join(folder, rank, world_size):
    """Sets torchrun's variables for the frameworks. The ranks meet in a file, and not at a port."""
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )
    timeout = datetime.timedelta(seconds=DEADLINE / 2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size, rank)
