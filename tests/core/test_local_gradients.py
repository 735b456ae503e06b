"""Gradients that the script computes, and then assigns or adds to `p.grad`."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.core.pair import Pair
from tests.large_models.support import stage_3
from tests.support.reference import (
    assert_close,
    batch,
    reference_backward,
    square_loss,
    this_rank,
)

CLIPS = {
    "none": lambda params: None,
    "norm": lambda params: clip_grad_norm_(params, 3.0),
    "norm, one by one": lambda params: clip_grad_norm_(params, 3.0, foreach=False),
    "largest element": lambda params: clip_grad_norm_(params, 1.0, "inf"),
    "value": lambda params: clip_grad_value_(params, 1.0),
}


def lopsided_loss(model, step, rank):
    """Only rank 1's gradient is over the limits."""
    return square_loss(model, step, rank) * (30 if rank == 1 else 0.1)


def add_local(model, step, skips_last=False):
    params = list(model.parameters())
    grads = torch.autograd.grad(lopsided_loss(model, step, this_rank()), params)
    for param, grad in list(zip(params, grads, strict=True))[: -1 if skips_last else None]:
        if param.grad is None:
            param.grad = grad.clone()
        else:
            param.grad += grad


def run_local(stage, how, clip):
    pair = (stage_3 if stage == 3 else Pair)(loss=lopsided_loss, lr=0.01)
    for step in range(2):
        pair.zero_grad()
        if how == "added":
            pair.backward()
        add_local(pair.model, step)
        reference_backward(pair.reference, step, lopsided_loss)
        if how == "added, then backward":
            pair.backward()
            add_local(pair.model, step)
            reference_backward(pair.reference, step, lopsided_loss)
            pair.backward()
        assert_close(*(CLIPS[clip](model.parameters()) for model, _ in pair.sides))
        pair.step()
        pair.check()


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("how", ["assigned", "added", "added, then backward"])
@pytest.mark.parametrize("stage", [2, 3])
def test_local_gradients_are_averaged_before_a_stock_clip_and_the_step(pool3, stage, how, clip):
    pool3.run(run_local, stage, how, clip)


def run_through_a_view():
    pair = Pair()
    pair.backward()
    view = pair.model[0].weight.grad[2:]
    view += 1 + this_rank()
    pair.reference[0].weight.grad[2:] += 1.5
    pair.step()
    assert_close(view, pair.reference[0].weight.grad[2:])
    pair.step()
    pair.check()


def test_a_view_shows_the_average_of_what_was_written_through_it(pool2):
    pool2.run(run_through_a_view)


def run_one_rank_lacks(clip):
    pair = Pair()
    add_local(pair.model, 0, skips_last=this_rank() == 0)
    reference_backward(pair.reference, 0, lopsided_loss)
    bias = pair.reference[4].bias
    bias.grad -= torch.autograd.grad(lopsided_loss(pair.reference, 0, 0), bias)[0] / 2
    assert_close(*(CLIPS[clip](model.parameters()) for model, _ in pair.sides))
    pair.step()
    pair.check()


@pytest.mark.parametrize("clip", ["norm", "value"])
def test_a_stock_clip_counts_a_gradient_that_only_another_rank_assigned(pool2, clip):
    pool2.run(run_one_rank_lacks, clip)


def run_with_own_norm():
    pair = Pair()
    add_local(pair.model, 0)
    norm = nn.utils.get_total_norm([param.grad for param in pair.model.parameters()])
    nn.utils.clip_grads_with_norm_(pair.model.parameters(), 3.0, norm)
    with pytest.raises(RuntimeError, match=r"not yet averaged.*optimizer\.clip_grad_norm"):
        pair.optimizer.step()


def test_a_clip_by_each_ranks_own_norm_is_refused(pool2):
    pool2.run(run_with_own_norm)


def loss_on_rank_0(model, step, rank):
    return square_loss(model, step, rank) if rank == 0 else batch(step, rank).sum()


def run_nothing_reached(set_to_none):
    pair = Pair(loss=loss_on_rank_0)
    for _ in range(3):
        pair.zero_grad(set_to_none=set_to_none)
        pair.backward()
        pair.clip(0.1)
        pair.step()
    pair.check()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_rank_whose_pass_reached_nothing_gets_the_right_norm(pool2, set_to_none):
    pool2.run(run_nothing_reached, set_to_none)


def run_restored():
    def bodies():
        return [cell.cell_contents for cell in clip_grad_norm_.__closure__]

    pair = Pair().train(1)
    assert bodies() != [clip_grad_norm_.__wrapped__]
    pair.optimizer.close()
    assert bodies() == [clip_grad_norm_.__wrapped__]


def test_torchs_clips_are_its_own_again_after_the_last_optimizer(pool2):
    pool2.run(run_restored)
