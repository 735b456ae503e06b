"""Sends real SIGINTs to training jobs at random moments. Each rank then tries to save.

Usage: interrupt_runs.py FOLDER TRIALS CASE..., where a case is STAGE,TRANSPORT. After each job it
prints the case and whether the save was made or refused. It is a script because the ranks must fork
from a process that has no threads.
"""

import gc
import multiprocessing
import os
import random
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardwise
from tests.checkpoint.runs import Run, optimizer_for
from tests.support.reference import make_model

RANKS, SAVED, REFUSED = 2, 0, 3


def build(stage, transport=None):
    model = make_model()
    if stage is None:
        return Run(model, optimizer_for(model.parameters(), None))
    options = {"bucket_cap_mb": 2e-4, "transport": transport}
    if stage == 3:
        options["module"] = model
    wrapped = DistributedDataParallel(model) if stage == 1 else model
    return Run(wrapped, optimizer_for(model.parameters(), stage, **options))


def train(path, rank, store, stage, transport, is_training):
    options = {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), **options)
    run = build(stage, transport).train(range(1))
    run.save(path, extra={"outcome": "refused"})
    run.train(range(1, 3))
    try:
        is_training.release()
        run.train(range(3, 10**6))
    except BaseException:  # a rank may see its peer's failure before its own signal
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            run.save(path, extra={"outcome": "saved"}, timeout=1)
        except RuntimeError as error:
            print("#", str(error)[:150], flush=True)
            os._exit(REFUSED)
        os._exit(SAVED)


def require_one_moment(path):
    run = build(None)
    outcome = run.load(path)["outcome"]
    [steps] = {int(state["step"]) for state in run.optimizer.state.values()}
    assert steps == 1 if outcome == "refused" else steps >= 3
    torch.testing.assert_close(run.snapshot(), build(None).follow(range(steps), RANKS).snapshot())
    return outcome


def interrupt(folder, stage, transport):
    context, path = multiprocessing.get_context("fork"), folder / "last"
    is_training = context.Semaphore(0)
    folder.mkdir()
    arguments = (str(folder / "store"), stage, transport, is_training)
    ranks = [context.Process(target=train, args=(path, r, *arguments)) for r in range(RANKS)]
    try:
        for rank in ranks:
            rank.start()
        for _ in ranks:
            assert is_training.acquire(timeout=60)
        time.sleep(random.uniform(0.005, 0.05))
        for rank in ranks:
            os.kill(rank.pid, signal.SIGINT)
        for rank in ranks:
            rank.join(30)
        statuses = [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert None not in statuses, "a rank hangs"
    outcome = require_one_moment(path)
    assert (SAVED in statuses) == (outcome == "saved"), statuses
    return outcome


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    # So that the ranks have nothing left to import.
    shardwise.save_checkpoint(Path(sys.argv[1], "warm"), optimizer=build(None).optimizer)
    gc.freeze()  # nor to search, when they look for a DDP wrapper
    for case in sys.argv[3:]:
        stage, transport = case.split(",")
        for trial in range(int(sys.argv[2])):
            folder = Path(sys.argv[1], f"{case}-{trial}")
            print(case, interrupt(folder, int(stage), transport), flush=True)
