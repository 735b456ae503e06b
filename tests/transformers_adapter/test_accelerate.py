"""A plain Accelerate loop, with `ShardedAccelerator` beside the real `Accelerator`."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    DistributedType,
)
from torch import nn

import shardwise
from shardwise.adapters.transformers import ShardedAccelerator
from tests.core.test_overlap import slow_link
from tests.support.reference import (
    assert_close,
    assert_matches,
    assert_same_on_all_ranks,
    batch,
    make_model,
)

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


def start(stage, sharding=None, **arguments):
    """With no stage, the real `Accelerator`."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if stage:
        return ShardedAccelerator(
            cpu=True, sharding={"stage": stage, **(sharding or {})}, **arguments
        )
    return Accelerator(cpu=True, **arguments)


class Loop:
    def __init__(self, accelerator, model=None, shard=False, **options):
        self.accelerator = accelerator
        model = model or make_model()
        self.given = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **options)
        optimizer = shardwise.shard_optimizer(self.given) if shard else self.given
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        self.optimizer, self.scheduler, self.model = accelerator.prepare(
            optimizer, scheduler, model
        )
        self.norms = []

    def run(self, steps, poisoned=None):
        accelerator = self.accelerator
        for step in steps:
            with accelerator.accumulate(self.model), warnings.catch_warnings():
                warnings.filterwarnings("error", module="torch.optim|accelerate")
                loss = (self.model(batch(step, dist.get_rank())) - 1).square().mean()
                accelerator.backward(
                    loss * (torch.inf if (step, dist.get_rank()) == poisoned else 1)
                )
                if accelerator.sync_gradients and not poisoned:
                    self.norms.append(accelerator.clip_grad_norm_(self.model.parameters(), 0.5))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self


def saves_and_resumes(folder, stage):
    runs = {}
    for name, each in [("ours", stage), ("theirs", None)]:
        loop = runs[name] = Loop(start(each, gradient_accumulation_steps=2)).run(range(4))
        loop.accelerator.save_state(folder / name)
        loop.run(range(4, 8))
    assert_matches(runs["ours"].model, runs["theirs"].model)
    assert_close(runs["ours"].norms, runs["theirs"].norms)
    assert runs["ours"].optimizer.optimizer.stage == stage
    assert_close(*(runs[name].optimizer.state_dict()["state"] for name in ("ours", "theirs")))
    for name, each in [("ours", None), ("theirs", stage)]:
        loop = Loop(start(each, gradient_accumulation_steps=2), make_model(seed=5))
        loop.accelerator.load_state(folder / name)
        assert_matches(loop.run(range(4, 8)).model, runs["theirs"].model)


@STAGES
def test_the_loop_gives_the_same_numbers_and_checkpoints(two, three, tmp_path, stage):
    two.run(saves_and_resumes, tmp_path / "two", stage)
    three.run(saves_and_resumes, tmp_path / "three", stage)


def offloads_gradients():
    accelerator = start("auto", {"offload_gradients": True}, gradient_accumulation_steps=2)
    with mock.patch.object(shardwise.ShardedOptimizer, "no_sync") as keeps_full_gradients:
        ours = Loop(accelerator).run(range(4))
    keeps_full_gradients.assert_not_called()
    assert ours.optimizer.optimizer.stage == 2
    assert ours.optimizer.memory_report().host.gradients > 0
    theirs = Loop(start(None, gradient_accumulation_steps=2)).run(range(4))
    assert_matches(ours.model, theirs.model)
    assert_close(ours.norms, theirs.norms)


def test_offloaded_gradients_mean_stage_2_and_accumulate_as_shards(two):
    two.run(offloads_gradients)


def runs_under_the_real_accelerator(folder):
    ours = Loop(start(None), shard=True).run(range(3))
    ours.accelerator.save_state(folder)
    ours.run(range(3, 5))
    resumed = Loop(start(None), make_model(seed=5), shard=True)
    resumed.accelerator.load_state(folder)
    assert_matches(resumed.run(range(3, 5)).model, ours.model)
    assert_matches(ours.model, Loop(start(None)).run(range(5)).model)


def test_a_sharded_optimizer_works_under_the_real_accelerator(two, tmp_path):
    two.run(runs_under_the_real_accelerator, tmp_path)


def overflows(stage, fused):
    loops = []
    for each in (stage, None):
        accelerator = start(each)
        accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate makes one only for a GPU
        loops.append(Loop(accelerator, fused=fused).run(range(5), poisoned=(2, 1)))
        assert accelerator.scaler.get_scale() == 2**15
    assert_matches(loops[0].model, loops[1].model)
    assert loops[0].scheduler.get_last_lr() == loops[1].scheduler.get_last_lr()


@STAGES
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_moves_the_schedule_as_it_does_unsharded(two, stage, fused):
    two.run(overflows, stage, fused)


def keeps_models_equal(stage):
    def normed():
        torch.manual_seed(dist.get_rank())
        return nn.Sequential(nn.Linear(7, 5).requires_grad_(False), nn.BatchNorm1d(5))

    ours, theirs = (Loop(start(each), normed()).run(range(3)) for each in (stage, None))
    assert_same_on_all_ranks(ours.model.state_dict().values())
    assert_close(ours.model.eval()(batch(0, 0)), theirs.model.eval()(batch(0, 0)))


@pytest.mark.parametrize("stage", [2, 3])
def test_without_ddp_buffers_and_frozen_layers_are_kept_equal(two, stage):
    two.run(keeps_models_equal, stage)


def saves_in_subgroups(folder):
    group, _ = dist.new_subgroups(1)
    ours = Loop(start(1, {"process_group": group})).run(range(2))
    ours.accelerator.save_state(folder)
    dist.barrier()
    assert len(torch.load(folder / "optimizer.bin", weights_only=True)["state"]) == 6
    with pytest.raises(ValueError, match="drift apart"):
        Loop(start(2, {"process_group": group}))


def test_a_smaller_process_group_needs_stage_1(two, tmp_path):
    two.run(saves_in_subgroups, tmp_path)


def saves_alone(folder, stage):
    loop, plain = Loop(start(stage)).run(range(2)), Loop(start(None)).run(range(2))
    if dist.get_rank() == 0:  # as diffusers' scripts do
        loop.accelerator.save_state(folder)
        saved = torch.load(folder / "optimizer.bin", weights_only=True)
        torch.testing.assert_close(saved["state"], plain.optimizer.state_dict()["state"])
    expected = Loop(start(None))
    assert_matches(loop.run(range(2, 4)).model, expected.run(range(4)).model)
    resumed = Loop(start(stage))
    resumed.accelerator.load_state(folder)
    assert_matches(resumed.run(range(2, 4)).model, expected.model)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_main_process_may_save_alone(two, tmp_path, stage):
    two.run(saves_alone, tmp_path, stage)


def rest_of_the_model(stage, broadcasts):
    results = []
    for each in (1, stage):
        handler = DistributedDataParallelKwargs(broadcast_buffers=broadcasts)
        accelerator = start(each, kwargs_handlers=[handler])
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(7), make_model())
        plain = torch.optim.SGD(model[0].parameters(), lr=0.1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model[1].parameters(), 0.1))
        for step in range(2):
            accelerator.backward(model(batch(step, accelerator.process_index)).square().mean())
            plain.step(), optimizer.step(), model.zero_grad()
        with torch.no_grad():
            results.append(model.eval()(batch(9, 0)))
    assert_close(*results)


@pytest.mark.parametrize(("stage", "broadcasts"), [(2, True), (2, False), (3, True)])
def test_buffers_and_a_plain_optimizer_beside_are_as_under_ddp(two, stage, broadcasts):
    two.run(rest_of_the_model, stage, broadcasts)


def refuses():
    accelerator, model = start(2), make_model()
    model = accelerator.prepare(model)
    with pytest.raises(ValueError, match="no prepared optimizer holds any"):
        accelerator.backward(model(batch(0, 0)).sum())
    handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    with pytest.raises(ValueError, match="comm_hook"):
        Loop(start(2, kwargs_handlers=[handler]))
    with (
        mock.patch.object(ShardedAccelerator, "distributed_type", DistributedType.MEGATRON_LM),
        pytest.raises(ValueError, match="cannot run with MEGATRON_LM"),
    ):
        start(1)


def test_what_cannot_be_honoured_is_refused(two):
    two.run(refuses)


def overlaps(stage):
    with slow_link() as gathers:
        ours = Loop(start(stage, {"overlap_gather": True, "bucket_cap_mb": 2e-4})).run(range(4))
        assert_matches(ours.model, Loop(start(None)).run(range(4)).model)
    assert gathers
    with pytest.raises(ValueError, match="prepare the model before its optimizer"):
        optimizer = torch.optim.SGD(make_model().parameters())
        start(stage, {"overlap_gather": True}).prepare(optimizer)


@pytest.mark.parametrize("stage", [1, 2])
def test_overlap_gather_finds_the_model(two, stage):
    two.run(overlaps, stage)
