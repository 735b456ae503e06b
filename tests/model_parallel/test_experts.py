"""Experts on a mesh within the data-parallel ranks, against one plain process."""

from contextlib import nullcontext

import pytest
import torch
from torch import optim
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.model_parallel.models import (
    Mixture,
    Pair,
    assert_equal,
    assert_same_weights,
    mesh_of,
    whole,
)

SGD = {"kind": optim.SGD, "settings": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}}


def run_training(options, loop):
    Pair.with_experts(**options).train(**loop).assert_same_state()


@pytest.mark.parametrize(
    ("options", "loop"),
    [
        (SGD, {}),
        ({"ep": 4, **SGD}, {"passes": 2}),
        ({"stage": 3, "bucket_cap_mb": 2e-4}, {"passes": 2, "no_sync": True}),
        ({"stage": 3, "ep": 4, "offload_optimizer": True, "offload_parameters": True}, {}),
        ({"kind": optim.Adafactor, "settings": {"lr": 0.01}}, {}),
        ({"kind": optim.Adafactor, "settings": {"lr": 0.01}, "stage": 3}, {}),
        # The second half of the experts gets no token, so its ranks have no gradient for them.
        ({"chosen": (0, 1), **SGD}, {}),
        ({"chosen": (0, 1), "stage": 3, "bucket_cap_mb": 2e-4}, {"passes": 2}),
        ({"chosen": (3,), "ep": 4, "kind": optim.Adafactor, "settings": {"lr": 0.01}}, {}),
    ],
    ids=str,
)
def test_training(pool4, options, loop):
    pool4.run(run_training, options, loop)


def run_own_clip():
    pair = Pair.with_experts(reduce_in_step=True, max_grad_norm=0.05, **SGD)
    pair.train(
        before_step=lambda: torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.05)
    )


def test_reducing_in_the_step(pool4):
    pool4.run(run_own_clip)


def run_assigning():
    pair = Pair.with_experts(**SGD)

    def assign():
        for model in pair.model, pair.reference:
            model.experts.weight.grad = model.experts.weight.grad * 2
            model.experts.bias.grad += model.experts.bias.detach()
        assert_equal(whole(pair.model.experts.bias.grad.clone()), pair.reference.experts.bias.grad)

    pair.train(before_step=assign)


def test_a_gradient_that_is_read_and_written_back_is_scaled_once(pool4):
    pool4.run(run_assigning)


def run_moving(set_to_none, no_sync):
    pair = Pair.with_experts(**SGD)
    for step in range(3):
        pair.model.to("cpu")  # which swaps each DTensor, and so drops its hooks
        pair.train([step], set_to_none=set_to_none, passes=2, no_sync=no_sync)


@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_moving_the_model_after_the_optimizer_is_built(pool4, set_to_none, no_sync):
    pool4.run(run_moving, set_to_none, no_sync)


def run_moving_with_gradients(options, no_sync):
    pair = Pair.with_experts(**options, **SGD)
    for step in range(2):
        for number in range(2):
            with pair.optimizer.no_sync() if no_sync else nullcontext():
                pair.backward(2 * step + number)
            pair.model.to("cpu")
        pair.step()
    assert_same_weights(pair.model, pair.reference)


@pytest.mark.parametrize(
    ("options", "no_sync"),
    [({}, False), ({}, True), ({"reduce_in_step": True}, False), ({"stage": 3}, False)],
    ids=str,
)
def test_moving_the_model_between_backward_and_the_step(pool4, options, no_sync):
    pool4.run(run_moving_with_gradients, options, no_sync)


def run_second_optimizer():
    pair = Pair.with_experts(**SGD).train([0])
    pair.optimizer.close()
    Pair(pair.model.to("cpu"), pair.reference, pair.dp, **SGD).train()


def test_a_second_optimizer_on_a_model_that_has_moved(pool4):
    pool4.run(run_second_optimizer)


def run_idle_rank():
    pair = Pair.with_experts(**SGD)
    for step in range(2):
        for model, ranks in (pair.model, pair.own), (pair.reference, pair.all):
            for rank in (rank for rank in ranks if rank != 3):  # which makes no backward pass
                bias = model.experts.bias
                own = bias.to_local() if model is pair.model else bias.chunk(2)[rank % 2]
                loss = own.square().sum() * (step + rank) + model.head.bias.sum()
                (loss / len(ranks)).backward()
        pair.step()
    pair.train([2])


def test_a_rank_with_no_backward_pass(pool4):
    pool4.run(run_idle_rank)


def run_replicated_dimension():
    model = Mixture()
    model.experts.split_over(mesh_of(replica=2, ep=2), [Replicate(), Shard(0)])
    Pair(model, Mixture(), mesh_of(dp=4), **SGD).train()


def test_experts_on_a_mesh_of_two_dimensions(pool4):
    pool4.run(run_replicated_dimension)


def run_beside_tensor_parallelism(dp, kind):
    """Each tensor-parallel rank has a copy of the experts, which are cut over half of `dp`."""
    model, mesh = Mixture(), mesh_of(dp=dp, tp=2)
    parallelize_module(
        model.blocks[0], mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    model.experts.split_over(mesh_of(replica=dp // 2, ep=2, tp=2)["ep"])
    pair = Pair(model, Mixture(), mesh["dp"], kind=kind, settings={"lr": 0.01})
    pair.train().assert_same_state()


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adafactor])
def test_experts_beside_tensor_parallelism(pool4, kind):
    pool4.run(run_beside_tensor_parallelism, 2, kind)
