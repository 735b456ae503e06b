"""Every schedule of torch.distributed.pipelining, against one plain process."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining

from shardwise._grads.full_grad import GradientReader
from shardwise._grads.reduce_scatter import Reduction
from tests.model_parallel.models import assert_equal, mesh_of
from tests.model_parallel.pipelines import Pipelined, batch, plain, train_plain
from tests.support.pool import Pool

SCHEDULES = sorted(name for name in pipelining.__all__ if name.startswith("Schedule"))


def run_schedule(name, sizes, **options):
    mesh = mesh_of(**sizes)
    pipelined, (reference, optimizer) = (
        Pipelined(mesh, getattr(pipelining, name), **options),
        plain(),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*drift")
        norms = pipelined.train(range(3))
    assert_equal(norms, train_plain(reference, optimizer, range(3), sizes["dp"]))
    assert min(norms) > 0.1
    pipelined.assert_equals(reference)


@pytest.mark.parametrize("options", [{}, {"stage": 3}], ids=str)
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_with_a_clip_that_spans_the_stages(pool4, name, options):
    pool4.run(run_schedule, name, {"pp": 2, "dp": 2}, **options)


def test_all_schedules_are_known():
    assert len(SCHEDULES) >= 7


@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleInterleavedZeroBubble"])
def test_a_pipeline_with_tensor_parallelism(pool4, name):
    pool4.run(run_schedule, name, {"pp": 2, "dp": 1, "tp": 2})


def test_a_pipeline_with_no_data_parallelism(pool2):
    pool2.run(run_schedule, "ScheduleGPipe", {"pp": 2, "dp": 1})


def test_three_kinds_of_parallelism():
    with Pool(8) as pool:
        pool.run(run_schedule, "ScheduleInterleaved1F1B", {"pp": 2, "dp": 2, "tp": 2})


def run_counting(name, options):
    mesh = mesh_of(pp=2, dp=2)
    pipelined, (reference, optimizer) = (
        Pipelined(mesh, getattr(pipelining, name), **options),
        plain(),
    )
    pipelined.train([0])
    train_plain(reference, optimizer, [0], 2)
    with (
        mock.patch.object(
            Reduction, "finish", autospec=True, side_effect=Reduction.finish
        ) as finish,
        mock.patch.object(GradientReader, "read", side_effect=AssertionError("a gather")),
    ):
        for step in 1, 2:  # which accumulate
            pipelined.backward(step)
            for x, y in batch(step, 0), batch(step, 1):
                (torch.nn.functional.mse_loss(reference(x), y) / 2).backward()
            for param in reference.parameters():  # a schedule divides all that it finds
                param.grad *= 1 if step == 2 else 1 / 4
    if options:
        pipelined.optimizer.clip_grad_norm(None)
    assert (finish.call_count == 2) == (not options)
    for name, param in pipelined.model.named_parameters():
        assert_equal(param.grad.clone(), reference.get_parameter(name).grad)
    if mesh["dp"].get_local_rank():  # one replica evaluates alone
        is_last, (x, y) = pipelined.stages[-1].is_last, batch(0, 0)
        pipelined.schedule.eval(*[] if is_last else [x], target=y if is_last else None)
    dist.barrier()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Schedule1F1B", {}),
        ("ScheduleInterleavedZeroBubble", {}),
        ("ScheduleInterleavedZeroBubble", {"offload_gradients": True}),
    ],
    ids=str,
)
def test_a_schedule_reduces_once_and_gathers_no_gradient(pool4, name, options):
    pool4.run(run_counting, name, options)


def run_overflow():
    mesh = mesh_of(pp=2, dp=2)
    pipelined, scaler = Pipelined(mesh), torch.amp.GradScaler("cpu", init_scale=1.0)
    before = [param.detach().clone() for param in pipelined.model.parameters()]
    scaler.scale(torch.ones(()))
    if dist.get_rank() == 0:
        next(pipelined.model.parameters()).register_hook(lambda grad: grad * torch.inf)
    pipelined.backward(0)
    scaler.step(pipelined.optimizer)
    scaler.update()
    assert scaler.get_scale() == 0.5
    assert all(map(torch.equal, before, pipelined.model.parameters()))


def test_all_stages_skip_a_step_that_overflows_in_one(pool4):
    pool4.run(run_overflow)
