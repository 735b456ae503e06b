"""What a steady step enters: few files, none of a feature that is off, and few sync points."""

import ast
import gc
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
from shardwise._comm.sync import SyncPoint
from tests.support.launch import ROOT
from tests.support.pool import Pool

CORE = Path(shardwise.__file__).parent
FEATURES_THAT_ARE_OFF = re.compile(
    r"_checkpoint|_fusion|full_grad|out_of_step|replica_sync|ignored|offload|overlap|in_flight|"
    r"side_stream|store_barrier|late_ranks|changes|unsharded_state|local_grad|"
    r"server|message|sequences|bnb_settings|join|state_dict|aliases|"
    r"mesh|dtensors|distribution|pipeline|schedules"
)


# A dropped optimizer's finalizer would run inside some later step.
BUILT = []


@pytest.fixture(scope="module")
def ranks():
    """Ranks of its own, in which no other test has turned a feature on."""
    with Pool(2) as pool:
        yield pool


def build(stage, dtype=torch.float32):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(4)))
    model.to(dtype).register_buffer("mask", torch.ones(8))
    options = {"stage": stage, "module": model, "bucket_cap_mb": 2e-4}
    optimizer = shardwise.ShardedOptimizer(model.parameters(), torch.optim.AdamW, **options)

    def step():
        model(torch.ones(2, 8, dtype=dtype)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(5):
        step()
    BUILT.append(optimizer)
    return optimizer, step


def files_entered(stage, dtype):
    optimizer, step = build(stage, dtype)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        step()
    finally:
        sys.setprofile(None)
    optimizer.close()
    return sorted(str(Path(f).relative_to(CORE)) for f in files if Path(f).is_relative_to(CORE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("stage", "most"), [(2, 30), (3, 36)])
def test_a_steady_step_enters_few_files(ranks, stage, most, dtype):
    # A rank that tires of waiting for its peer takes another route.
    for files in ranks.run(with_long_timeouts, files_entered, stage, dtype):
        assert "_grads/reducer.py" in files and len(files) <= most
        assert list(filter(FEATURES_THAT_ARE_OFF.search, files)) == []
        assert any("_stage3" in file for file in files) == (stage == 3)


def with_long_timeouts(function, *args):
    with mock.patch.multiple("shardwise._utils.timeouts", ASK=100):
        return function(*args)


def sync_points_beside_a_closed_stage_3():
    def count():
        with mock.patch.object(SyncPoint, "wait", autospec=True, side_effect=SyncPoint.wait) as spy:
            step()
        return len({call.args[0] for call in spy.call_args_list})

    optimizer, step = build(2)
    before = count()
    closed, _ = build(3)
    gc.disable()
    try:
        closed.close()
        after = count()
    finally:
        gc.enable()
    optimizer.close()
    return before, after


def test_a_closed_stage_3_optimizer_costs_the_next_nothing(ranks):
    # One as backward begins, one for its summary, and one for the step.
    assert ranks.run(with_long_timeouts, sync_points_beside_a_closed_stage_3) == [(3, 3)] * 2


def test_every_timeout_stands_in_one_module():
    names = [
        f"{file.name}: {node.id}"
        for file in (ROOT / "src" / "shardwise").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Name) and re.search(r"SECONDS|TIMEOUT", node.id)
    ]
    assert names == []


def test_the_walks_in_the_docs_name_code_that_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    steps = re.findall(r"`(\w+/\w+\.py)`: ((?:`[\w.]+`(?:, )?)+)", page)
    assert len(steps) > 15
    for file, names in steps:
        source = (CORE / file).read_text()
        for name in re.findall(r"\w+", names):
            assert re.search(rf"(def|class) {name}\b", source), (file, name)
    assert all((CORE / file).exists() for file in re.findall(r"`(_\w+/\w+\.py)`", page))
