"""What `p.grad` does, and refuses to do, at stage 2."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from tests.core.pair import Pair
from tests.support.reference import assert_close, reference_backward, square_loss, this_rank


def started():
    pair = Pair()
    pair.backward()
    return pair, pair.model[0].weight, pair.reference[0].weight


def run_reads():
    pair, ours, theirs = started()
    reads = [
        lambda grad: grad.norm(),
        lambda grad: grad.data.norm(2),
        lambda grad: torch.norm(grad.detach(), 1),
        lambda grad: torch.linalg.norm(grad),
        lambda grad: torch.linalg.vector_norm(grad, float("inf"), keepdim=True),
        lambda grad: grad.double().norm(),
        lambda grad: grad.clone().cpu().float().flatten().norm(),
        lambda grad: grad.view(-1).norm(dtype=torch.float64),
        lambda grad: torch.zeros_like(grad),
    ]
    for read in reads:
        assert_close(read(ours.grad), read(theirs.grad))
    assert (ours.grad.shape, ours.grad.dtype) == (ours.shape, ours.dtype)
    assert "ShardedGradient" in repr(ours.grad) and "ShardedGradient" in f"{ours.grad}"
    assert pair.model.to("cpu") is pair.model
    assert copy.deepcopy(pair.model)[0].weight.grad is None
    torch.save(pair.model, io.BytesIO())
    pair.step()
    pair.check()


def test_what_loggers_and_frameworks_do(pool2):
    pool2.run(run_reads)


def run_writes():
    pair, ours, theirs = started()
    for param in (ours, theirs):
        param.grad *= 3
        param.grad.data.div_(torch.tensor(-2.0))
        param.grad.clamp_(min=-0.01)
        param.grad.detach().mul_(-2)
        param.grad.clamp_max_(0.015)
        param.grad /= 4
    pair.check_gradients()
    pair.backward()
    pair.check_gradients()
    for model, _ in pair.sides:
        model[2].weight.grad.fill_(0)
    pair.clip(0.1)
    pair.step()
    pair.check()


def test_scaling_and_clamping_compose(pool):
    pool.run(run_writes)


def run_conversion_with_gradients():
    pair, ours, _ = started()
    for model, _ in pair.sides:
        model.double()
    assert ours.grad.dtype == torch.float64
    pair.backward()
    pair.step()
    pair.check()


def test_gradients_survive_a_conversion_of_the_model(pool2):
    pool2.run(run_conversion_with_gradients)


def run_refusals():
    pair, ours, _ = started()
    attempts = [
        lambda grad: grad.sum(),
        lambda grad: grad + 1,
        lambda grad: grad.add_(torch.ones(13, 7)),
        lambda grad: grad.mul_(torch.ones(13, 7)),
        lambda grad: torch.ones(13, 7).mul_(grad),
        lambda grad: torch.ones(13, 7).copy_(grad),
        lambda grad: grad[0],
        lambda grad: grad.norm(dim=0),
        lambda grad: grad.clamp_(min=1),
        lambda grad: grad.clone().mul_(2),
        lambda grad: grad.numpy(),
        lambda grad: grad.tolist(),
        pickle.dumps,
        copy.deepcopy,
    ]
    for attempt in attempts:
        with pytest.raises(RuntimeError, match=r"full_grad.*stage=1"):
            attempt(ours.grad)
    pair.step()
    pair.check()


def test_anything_else_names_the_fix(pool2):
    pool2.run(run_refusals)


def run_outdated():
    pair, ours, _ = started()
    kept, copied = ours.grad, ours.grad.clone()
    ours.grad.mul_(2)
    with pytest.raises(RuntimeError, match="kept from earlier"):
        copied.norm()
    pair.model.zero_grad()
    pair.backward()
    with pytest.raises(RuntimeError, match="kept from earlier"):
        kept.norm()
    ours.grad = kept
    with pytest.raises(RuntimeError, match="kept from earlier"):
        pair.optimizer.step()


def test_a_kept_handle_never_gives_newer_values(pool2):
    pool2.run(run_outdated)


def run_non_finite():
    pair, ours, _ = started()
    (ours.sum() * (float("nan") if this_rank() else 1.0)).backward()
    for order in (1, 2, "inf"):
        with pytest.raises(RuntimeError, match="non-finite"):
            nn.utils.clip_grad_norm_(pair.model.parameters(), 1.0, order, error_if_nonfinite=True)
    pair.zero_grad(set_to_none=False)
    pair.backward()
    pair.step()
    pair.check()


def test_a_nan_shows_on_every_rank_and_zeroing_clears_it(pool2):
    pool2.run(run_non_finite)


def run_second_order():
    def penalised(model, step, rank):
        loss = square_loss(model, step, rank)
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(grad.square().sum() for grad in grads)

    pair = Pair(loss=penalised).train(2)
    pair.zero_grad()
    for step in range(2):
        square_loss(pair.model, step, this_rank()).backward(create_graph=True)
        reference_backward(pair.reference, step)
    pair.step()
    pair.check()


def test_gradient_penalties_and_create_graph(pool2):
    pool2.run(run_second_order)


def run_read_in_backward():
    pair = Pair()
    pair.model[0].weight.register_post_accumulate_grad_hook(
        lambda param: param.grad.norm() and None
    )
    with pytest.raises(RuntimeError, match="inside a backward pass"):
        pair.backward()
    torch.distributed.barrier()  # or the first to raise takes its optimizer from under the other


def test_a_gradient_cannot_be_read_while_it_is_being_reduced(pool2):
    pool2.run(run_read_in_backward)
