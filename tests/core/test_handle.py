"""`p.grad` at stage 2: its fast paths, and what it refuses."""

import copy
import io
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from shardwise._grads import full_grad
from shardwise._grads.full_grad import GradientReader
from tests.core.pair import Pair
from tests.support.reference import (
    assert_close,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)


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
    assert repr(ours.grad) == f"{ours.grad}" == repr(ours.grad.clone())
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
    pair, ours, theirs = started()
    for model, _ in pair.sides:
        model[2].bias.grad.add_(1)
    if this_rank() == 0:
        ours.grad.sum()
    with mock.patch.object(GradientReader, "read", side_effect=AssertionError("made whole")):
        for model, _ in pair.sides:
            model.double()
    assert_close(ours.grad + 0, theirs.grad)
    pair.backward()
    pair.step()
    pair.check()


def test_gradients_survive_a_conversion_of_the_model(pool2):
    pool2.run(run_conversion_with_gradients)


def run_fast_paths():
    pair, scaler = Pair(), torch.amp.GradScaler("cpu")
    scaler.scale(square_loss(pair.model, 1, this_rank())).backward()
    with mock.patch.object(GradientReader, "_raw", side_effect=AssertionError("made whole")):
        scaler.unscale_(pair.optimizer)
        reference_backward(pair.reference, 1)
        for model, _ in pair.sides:
            for param in model.parameters():
                param.grad /= 2 + param.grad.detach().norm()
                torch.zeros_like(param.grad.data)
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
        pair.clip(0.1)
        pair.clip(0.01, "inf")
        pair.step()
        pair.zero_grad(set_to_none=False)
        pair.train(1)


def test_clips_and_loss_scalers_make_nothing_whole(pool):
    pool.run(run_fast_paths)


def run_no_checksums():
    """The gradient of a sum is copied into place, as a buffer of the script's would be added to."""
    pair = Pair(loss=lambda model, _, rank: sum(p.sum() * (1 + rank) for p in model.parameters()))

    def accumulate():
        pair.zero_grad()
        with pair.optimizer.no_sync():
            pair.backward()
        pair.backward()

    with mock.patch.object(full_grad, "digest", side_effect=AssertionError("checksum")):
        pair.train(between=accumulate)


def test_a_loop_that_reads_nothing_takes_no_checksum(pool2):
    pool2.run(run_no_checksums)


def run_reshaping():
    pair, ours, _ = started()
    for attempt in (
        lambda grad: grad.t_(),
        lambda grad: grad.set_(torch.ones(13, 7)),
        lambda grad: setattr(grad, "data", torch.ones(3)),
    ):
        with pytest.raises(RuntimeError, match=r"change the shape.*stage=1"):
            attempt(ours.grad)
    pair.step()
    pair.check()


def test_a_gradient_keeps_its_shape(pool2):
    pool2.run(run_reshaping)


def run_kept():
    pair, ours, theirs = started()
    forms = [
        lambda g: g.clone(),
        lambda g: g.detach(),
        lambda g: g.data,
        lambda g: g[2:],
        lambda g: g,
    ]
    kept = [[form(param.grad) for form in forms] for param in (ours, theirs)]
    alias, bare = [model[2].bias.grad.detach() for model, _ in pair.sides], pair.model[4].bias.grad
    for param in (ours, theirs):
        param.grad.mul_(2)
    pair.step()
    pair.train(2)
    assert_close([each.clone() for each in kept[0]], kept[1])
    assert_close(alias[0].clone(), alias[1])
    with pytest.raises(RuntimeError, match=r"kept from earlier.*clone"):
        bare.norm()
    for param, earlier in zip((ours, theirs), kept, strict=True):
        param.grad = earlier[1]
    pair.step()
    pair.check()


def run_reused():
    pair, ours, _ = started()
    unheld, marked, held = ours, pair.model[2].bias, pair.model[4].bias
    marked.grad.note, holder = "the script's", torch.zeros_like(held, requires_grad=True)
    holder.grad = held.grad  # held in C++ alone
    before = weakref.ref(unheld.grad)
    pair.step()
    pair.train(1)
    assert unheld.grad is before()
    assert not hasattr(marked.grad, "note") and held.grad is not holder.grad


def test_a_handle_serves_again_only_if_the_script_cannot_tell(pool2):
    pool2.run(run_reused)


def test_what_is_kept_has_its_old_values_or_raises(pool):
    pool.run(run_kept)


def run_underflow():
    for dtype, tiny in ((torch.float32, 1e-25), (torch.float64, 1e-170)):
        model = nn.Linear(7, 3).to(dtype)
        pair = Pair(model=model, loss=lambda net, _, rank, t=tiny: net.bias.sum() * t * (rank + 1))
        pair.backward()
        for each, _ in pair.sides:
            each.bias.grad.mul_(1 / tiny)
        pair.clip(0.1)
        pair.step()
        pair.check()


def test_a_gradient_whose_square_underflows(pool2):
    pool2.run(run_underflow)


def run_own_buffer(how):
    pair = Pair()
    buffers = [torch.zeros(sum(p.numel() for p in model.parameters())) for model, _ in pair.sides]
    for (model, _), flat in zip(pair.sides, buffers, strict=True):
        params = list(model.parameters())
        for param, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
            param.grad = part.view(param.shape) if how == "view" else torch.zeros_like(param)
            param.grad.data = part.view(param.shape)
    for _ in range(3):
        for flat in buffers:
            flat.data.zero_()
        with pair.optimizer.no_sync():
            pair.backward()
        pair.backward()
        assert_close(*buffers)
        for flat in buffers:
            flat.mul_(0.1 / flat.norm())
        pair.step()
    pair.check()


@pytest.mark.parametrize("how", ["view", "data"])
def test_gradients_in_a_buffer_of_the_scripts(pool, how):
    pool.run(run_own_buffer, how)


def run_own_tensors():
    pair = Pair()
    buffers = [[torch.zeros_like(p) for p in model.parameters()] for model, _ in pair.sides]
    for (model, _), own in zip(pair.sides, buffers, strict=True):
        for param, buffer in zip(model.parameters(), own, strict=True):
            param.grad = buffer
    for _ in range(3):
        torch._foreach_zero_(buffers[0] + buffers[1])
        pair.backward()
        assert_close(*buffers)
        pair.step()
    pair.check()


def test_gradients_in_tensors_of_the_scripts(pool2):
    pool2.run(run_own_tensors)


def run_refilled(is_part):
    pair = Pair()
    buffer = torch.zeros(20 if is_part else 13)
    pair.model[0].bias.grad = buffer[:13] if is_part else buffer
    pair.optimizer.step()
    buffer.fill_(this_rank() + 1)
    with pytest.raises(RuntimeError, match=r"written to the tensor that it assigned.*again"):
        pair.optimizer.step()
    pair.model[0].bias.grad = buffer[:13]
    pair.reference[0].bias.grad = torch.full((13,), (world_size() + 1) / 2)
    pair.step()
    pair.check()


@pytest.mark.parametrize("is_part", [False, True])
def test_an_assigned_tensor_that_is_refilled_must_be_assigned_again(pool2, is_part):
    pool2.run(run_refilled, is_part)


def run_assigned_and_clipped(clip):
    pair = Pair()
    params = list(pair.model.parameters())
    grads = torch.autograd.grad(square_loss(pair.model, 0, this_rank()), params)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.div_(2)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if clip == "by hand":
            torch._foreach_mul_(grads, 0.1 / nn.utils.get_total_norm(grads))
        else:
            pair.optimizer.clip_grad_norm(0.1)
        pair.optimizer.step()
    return ["optimizer.clip_grad_norm" in str(each.message) for each in said]


def test_a_clip_by_hand_of_assigned_gradients_warns(pool):
    assert pool.run(run_assigned_and_clipped, "by hand") == [[True]] * pool.size
    assert pool.run(run_assigned_and_clipped, "own") == [[]] * pool.size


def run_penalty_on_grad(passes):
    pair = Pair()
    for step in range(passes):
        square_loss(pair.model, step, this_rank()).backward(create_graph=True)
    penalty = sum(param.grad.square().sum() for param in pair.model.parameters())
    with pytest.raises(RuntimeError, match=r"create_graph=True.*torch\.autograd\.grad"):
        penalty.backward()


@pytest.mark.parametrize("passes", [1, 2])
def test_a_penalty_on_p_grad_names_the_fix(pool2, passes):
    pool2.run(run_penalty_on_grad, passes)


def run_sum_in_a_hook(use):
    pair = Pair()

    @pair.model[0].weight.register_post_accumulate_grad_hook
    def hook(param):
        use(param.grad + torch.ones_like(param))

    if use is id:
        pair.train()
        return
    with pytest.raises(RuntimeError, match="inside a backward pass"):
        pair.backward()
    torch.distributed.barrier()


@pytest.mark.parametrize("use", [id, torch.sum])
def test_a_sum_in_a_hook_is_not_taken_for_accumulation(pool2, use):
    pool2.run(run_sum_in_a_hook, use)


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
