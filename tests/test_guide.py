"""The code of docs/guide.md, run as printed on two ranks and compared with its own DDP script."""

import contextlib
import io
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise
from tests.support.launch import ROOT
from tests.support.reference import assert_close, assert_matches, batch, make_model, this_rank

PAGE = (ROOT / "docs" / "guide.md").read_text()
# A block that the guide gains fails here, until a test runs it.
DDP, STEP, STAGE_2, STAGE_1, STAGE_3, RESUME, SAVE_FILE, REPORT, OFFLOAD = re.findall(
    r"```python\n(.*?)```", PAGE, re.DOTALL
)
SETUPS = {"1": STAGE_1, "2": STAGE_2, "3": STAGE_3, "3-offloaded": OFFLOAD}
TIMEOUT = 60


def build_model():
    """It differs between the ranks, and has buffers."""
    return nn.Sequential(make_model(seed=this_rank()), nn.Tanh(), nn.BatchNorm1d(3)).double()


def batches(count):
    return [batch(step, this_rank(), dtype=torch.float64) for step in range(count)]


def script(*blocks, **given):
    """The names that those blocks leave, when run after what the guide assumes."""
    names = {
        "torch": torch,
        "shardwise": shardwise,
        "DistributedDataParallel": DistributedDataParallel,
        "build_model": build_model,
        "model": build_model(),
        "device": "cpu",
        "loss_fn": lambda output: (output - torch.arange(len(output))[:, None]).square().mean(),
        **given,
    }
    exec("\n".join(blocks), names)
    return names


def train(names, data):
    return [names["train_step"](each).detach() for each in data]


def bare(names):
    return getattr(names["model"], "module", names["model"])


def _train_beside_ddp(setup, stage):
    ours, theirs = script(setup, STEP), script(DDP, STEP)
    assert_close(train(ours, batches(5)), train(theirs, batches(5)))
    assert ours["optimizer"].stage == stage
    assert_matches(ours["model"], theirs["model"])
    for names in (ours, theirs):  # DDP copies the buffers only in the next forward pass
        names["model"].eval()
    assert_close(*(names["model"](batches(1)[0]) for names in (ours, theirs)))


@pytest.mark.parametrize("name", SETUPS)
def test_each_setup_gives_ddps_losses_and_model(pool2, name):
    pool2.run(_train_beside_ddp, SETUPS[name], int(name[0]), timeout=TIMEOUT)


def _resume_at_each_stage(path):
    theirs = script(DDP, STEP)
    train(theirs, batches(9))
    for run, setup in enumerate(SETUPS.values()):
        # Each run makes one step after its last save, which the next run has to repeat.
        ours = script(setup, STEP, RESUME, path=path, batches=batches(2 * run + 3), save_every=2)
        assert ours["done"] == 2 * run
    assert_matches(ours["model"], theirs["model"])
    assert ours["scheduler"].get_last_lr() == theirs["scheduler"].get_last_lr()


def test_a_run_resumes_at_any_stage(pool2, tmp_path):
    pool2.run(_resume_at_each_stage, tmp_path / "last", timeout=TIMEOUT)


def _save_on_rank_0(setup, file):
    ours, theirs = script(setup, STEP, file=file), script(DDP, STEP)
    train(theirs, batches(2))
    bare(ours).load_state_dict(bare(theirs).state_dict())
    for name in ("optimizer", "scheduler"):
        ours[name].load_state_dict(theirs[name].state_dict())
    assert_close(train(ours, batches(2)), train(theirs, batches(2)))
    exec(SAVE_FILE, ours)
    dist.barrier()
    if this_rank() == 0:
        saved = torch.load(file, weights_only=True)
        weights = {key.removeprefix("module."): value for key, value in saved["model"].items()}
        assert_close(weights, dict(bare(theirs).state_dict()))
        assert_close(saved["optimizer"]["state"], theirs["optimizer"].state_dict()["state"])


@pytest.mark.parametrize("name", ["1", "2", "3"])
def test_plain_state_dicts_come_from_ddp_and_go_back(pool2, tmp_path, name):
    pool2.run(_save_on_rank_0, SETUPS[name], tmp_path / "run.pt", timeout=TIMEOUT)


def _report():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    names = script(STAGE_2, STEP, model=model)
    train(names, [batch(0, this_rank(), width=1024)])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(REPORT, names)
    return output.getvalue()


def test_the_report_is_as_printed(pool2):
    assert f"```text\n{pool2.run(_report, timeout=TIMEOUT)[0]}```" in PAGE


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_bytes_a_parameter_are_the_estimates(stage):
    fixed, shared = re.search(rf"^\| {stage} \|.*\| (?:(\d+) \+ )?(\d+)/N \|$", PAGE, re.M).groups(
        0
    )
    report = shardwise.estimate_memory(8, ranks=8, stage=stage)
    assert (report.sharded.total, report.unsharded.total) == (8 * int(fixed) + int(shared), 8 * 16)
