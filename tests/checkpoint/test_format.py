"""The format on disk: every version for ever, and readable by torch's own tools."""

import shutil
from http import HTTPStatus
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise._checkpoint import metadata
from shardwise.integration import open_checkpoint
from tests.checkpoint.runs import Run, Tagger, assert_equal, optimizer_for
from tests.support.reference import this_rank, world_size

# Each was written once by `save_known_values` on two ranks. Never write one again: add a folder for
# each new version.
V1, V2 = (Path(__file__).parent / "fixtures" / name for name in ("v1", "v2"))
SHIFTS = {"exp_avg": 1, "exp_avg_sq": 2}


def known(param, shift=0):
    """Exact in fp32 and not in bf16, different for each element, and made by no generator."""
    return (1 + torch.arange(param.numel()) / 1024 + param.numel() + shift).view(param.shape)


def tagger_run(stage, dtype):
    model = Tagger(1).to(dtype)
    offloaded = {"module": model, "offload_optimizer": True} if stage == 3 else {}
    return Run(model, optimizer_for(model.parameters(), stage, **offloaded))


def save_known_values(path):
    run = tagger_run(2, torch.bfloat16).train(range(3))
    for param in run.model.parameters():
        if not param.requires_grad:
            param.detach().fill_(0.5)
            continue
        run.optimizer.set_full_weight(param, known(param))
        for key, shift in SHIFTS.items():
            run.optimizer.set_full_state(param, key, known(param, shift))
    run.model.norm.running_mean.fill_(this_rank())
    run.optimizer.param_groups[0].update(lr=0.125, status=HTTPStatus.OK)
    torch.manual_seed(100 + this_rank())
    scaler = torch.amp.GradScaler("cpu", 8.0)
    run.save(path, extra={"step": 3, "out": Path("runs"), "rank": this_rank(), "scaler": scaler})


def load_known_values(path, stage, dtype):
    run, scaler = tagger_run(stage, dtype), torch.amp.GradScaler("cpu")
    extra = run.load(path, extra={"scaler": scaler})
    rank = this_rank() if world_size() == 2 else 0
    assert extra == {"step": 3, "out": Path("runs"), "rank": rank, "scaler": scaler.state_dict()}
    assert scaler.get_scale() == 8.0
    assert torch.initial_seed() == (100 + rank if world_size() == 2 else 1)
    assert run.model.norm.running_mean.tolist() == [rank] * 5
    assert run.model.frozen.bias.tolist() == [0.5] * 5
    assert run.optimizer.param_groups[0]["lr"] == 0.125
    assert run.optimizer.param_groups[0].get("status") is (None if path == V1 else HTTPStatus.OK)
    for param in (param for param in run.model.parameters() if param.requires_grad):
        assert_equal(param, known(param).to(dtype))
        if stage:
            assert_equal(run.optimizer.full_weight(param), known(param))
        state = run.optimizer.full_state(param) if stage else run.optimizer.state[param]
        assert state["step"] == 3
        for key, shift in SHIFTS.items():
            assert_equal(state[key], known(param, shift))
    run.train(range(1))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("path", [V1, V2], ids=["v1", "v2"])
def test_each_version_loads_on_any_number_of_ranks(pool, path, stage):
    pool.run(load_known_values, path, stage, torch.bfloat16)


@pytest.mark.parametrize(("path", "version"), [(V1, 1), (V2, 2)], ids=["v1", "v2"])
def test_each_version_loads_into_plain_torch(path, version):
    assert open_checkpoint(path).manifest["version"] == version
    load_known_values(path, None, torch.float32)


def test_version_1_is_saved_over(tmp_path):
    shutil.copytree(V1, tmp_path / "run")
    save_checkpoint(tmp_path / "run", extra={"step": 4})
    assert load_checkpoint(tmp_path / "run") == {"step": 4}
    assert len(list((tmp_path / "run").iterdir())) == 2


def test_a_newer_version_is_refused_by_name(tmp_path):
    shutil.copytree(V1, tmp_path / "run")
    newer = metadata.FORMAT_VERSION + 1
    (tmp_path / "run/.metadata").write_text(f"anything\nshardwise-checkpoint {newer} at all\n")
    with pytest.raises(CheckpointError, match=f"format version {newer}.*Upgrade shardwise"):
        load_checkpoint(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_dcp_reads_what_is_saved_today(pool2, tmp_path):
    pool2.run(save_known_values, tmp_path / "run")
    model = Tagger().bfloat16()
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path / "run")
    assert_equal(model.tied.weight, known(model.tied.weight).bfloat16())
    dcp_to_torch_save(tmp_path / "run", tmp_path / "all.pt")
    with torch.serialization.safe_globals([HTTPStatus]):
        everything = torch.load(tmp_path / "all.pt", weights_only=True)
    [group] = everything["optimizer"]["param_groups"]
    assert (group["lr"], group["params"][0]) == (0.125, "frozen.weight")
    state = everything["optimizer"]["state"]["first.weight"]
    assert_equal(state["exp_avg"], known(model.first.weight, 1))
    assert everything["extra"]["step"] == 3
