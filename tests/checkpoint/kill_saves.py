"""Kills one rank before each call that a save makes to the file system, in turn.

Usage: kill_saves.py FOLDER CASE..., where a case is RANKS,VICTIM,first|again,sync|async. For each
kill it prints the case and which checkpoint loads. It is a script because the ranks must fork from
a process that has no threads.
"""

import gc
import io
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwise
from tests.checkpoint.runs import Run, assert_equal, optimizer_for

CALLS = {"mkdir", "fsync", "replace", "rename", "unlink", "rmdir"}


def run_at(step, stage):
    """Every rank has the same gradients, so one process knows what they must have saved."""
    torch.manual_seed(0)
    model = nn.Linear(7, 3, bias=False)
    optimizer = optimizer_for(model.parameters(), stage, torch.optim.SGD, lr=0.5, momentum=0.5)
    return Run(model, optimizer, lambda model, *_: model.weight.sum()).train(range(step))


def die_at(moment):
    count = itertools.count()

    def watch(frame, event, function):
        if event != "c_call":
            return
        is_write = isinstance(getattr(function, "__self__", None), io.BufferedWriter)
        if (is_write or function.__name__ in CALLS) and next(count) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    threading.setprofile(watch)


def save(path, rank, ranks, store, moment, async_save):
    if ranks > 1:
        options = {"rank": rank, "world_size": ranks, "timeout": timedelta(seconds=60)}
        dist.init_process_group("gloo", store=dist.FileStore(store, ranks), **options)
    run = run_at(2, stage=2)
    if moment is not None:
        die_at(moment)
    try:
        saving = run.save(path, extra={"step": 2}, async_save=async_save)
        if async_save:
            saving.result()
    except RuntimeError as error:
        sys.exit(3 if "was killed" in str(error) else str(error))


def loaded_step(path):
    if not path.exists():
        return None
    run = run_at(0, stage=None)
    step = run.load(path)["step"]
    assert_equal(run.snapshot(), run_at(step, stage=None).snapshot())
    return step


def kill_at_every_moment(folder, case):
    ranks, victim, which, mode = case.split(",")
    ranks, victim, path = int(ranks), int(victim), Path(folder, "runs", "last")
    context = multiprocessing.get_context("fork")
    run_at(1, stage=2).save(path)  # so that the ranks have nothing left to import
    gc.freeze()  # nor to search, when they look for a DDP wrapper
    loaded = []
    for moment in itertools.count():
        shutil.rmtree(path.parent)
        if which == "again":
            run_at(1, stage=None).save(path, extra={"step": 1})
        store = f"{folder}/store-{moment}"
        processes = [
            context.Process(
                target=save,
                args=(
                    path,
                    rank,
                    ranks,
                    store,
                    moment if rank == victim else None,
                    mode == "async",
                ),
                daemon=True,
            )
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        statuses = [process.exitcode for process in processes]
        loaded.append(f"{case} {loaded_step(path)}")

        shardwise.save_checkpoint(path)
        assert os.listdir(path.parent) == ["last"], "the next save clears what the killed one left"
        assert len(os.listdir(path)) == 2
        if statuses == [0] * ranks:
            return loaded
        assert statuses == [-signal.SIGKILL if rank == victim else 3 for rank in range(ranks)]


if __name__ == "__main__":
    cases = sys.argv[2:]
    folders = [Path(sys.argv[1], case) for case in cases]
    # Side by side, since each mostly waits for its ranks to end.
    with ProcessPoolExecutor(len(cases), multiprocessing.get_context("fork")) as workers:
        print(*itertools.chain(*workers.map(kill_at_every_moment, folders, cases)), sep="\n")
