"""Any operation on `p.grad` gives what it gives on the reference's gradient."""

import copy  # noqa: F401
import io
import logging
import pickle  # noqa: F401
from contextlib import nullcontext
from unittest import mock

import numpy as np  # noqa: F401
import pytest
import safetensors.torch  # noqa: F401
import torch
import torch.distributed as dist  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.distributed.algorithms import Join

from shardwise._grads import full_grad
from shardwise._grads.full_grad import GradientReader
from shardwise._utils import devices
from tests.core.pair import Pair
from tests.core.test_optimizers import Lamb
from tests.core.test_properties import SEEDED
from tests.support.graces import graces
from tests.support.reference import (
    assert_close,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
    world_size,  # noqa: F401
)


def saved_and_loaded(tensor):
    torch.save({"grad": tensor}, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)["grad"]


def in_inference_mode(function):
    with torch.inference_mode():
        return function()


# Each is evaluated with `p`, and with `kept`, a list that lasts through the run.
READS = [
    "p.grad.abs().max()",
    "torch.isnan(p.grad).any()",
    "p.grad.mean(), p.grad.std()",
    "p.grad.norm(), p.grad.data.norm(1), p.grad.norm(dim=0), p.grad.norm(-1 / 0.5)",
    "p.grad.flatten().cumsum(0)",
    "torch.cat([p.grad.view(-1), p.view(-1)])",
    "torch.stack(torch._foreach_mul([p.grad, p], 3))",
    "p.grad.cpu().numpy().copy(), np.asarray(p.grad).sum()",
    "torch.tensor(p.grad.tolist()), torch.as_tensor(p.grad) + 0, list(p.grad)[-1] + 0",
    "p.grad.flatten()[1].item()",
    "saved_and_loaded(p.grad), pickle.loads(pickle.dumps(p.grad)), copy.deepcopy(p.grad)",
    "safetensors.torch.load(safetensors.torch.save({'g': p.grad}))['g']",
    "torch.from_dlpack(p.grad).sum(), p.new_empty(0).set_(p.grad).sum()",
    "torch.empty_like(p).copy_(p.grad), p.new_ones(p.shape).mul_(p.grad), p.grad.double()",
    "[each.sum() for each in kept]",
    "kept.append(p.grad.view(-1)[1:])",
    "kept.append(p.grad.detach())",
    "kept.append(torch.zeros_like(p)), setattr(kept[-1], 'data', p.grad.view_as(p))",
    "kept.append(p.grad.clone())",
    "kept.append(torch.from_numpy(p.grad.numpy()))",
    "kept.append(in_inference_mode(lambda: torch.atleast_1d(p.grad)))",
]
WRITES = [
    "p.grad.add_(p, alpha=0.1)",
    "p.grad.mul_(p.abs() > 0.1)",
    "p.grad.mul_(-0.5)",
    "p.grad.data.div_(3)",
    "p.grad.clamp_(-0.02, 0.03)",
    "p.grad.clamp_(min=0.01)",
    "p.grad.zero_()",
    "p.grad.fill_(0.1)",
    "p.grad.__setitem__(0, 0.2)",
    "p.grad.view(-1)[::2].data.neg_()",
    "p.grad.numpy().__imul__(2)",
    "p.grad.copy_(p.grad.flip(0))",
    "torch.mul(p, 0.1, out=p.grad)",
    "torch._foreach_add_([p.grad], [p], alpha=0.01)",
    "setattr(p.grad, 'data', p.grad.tanh() + 0.01)",
    "setattr(p, 'grad', p.grad / 2)",
    "setattr(p, 'grad', p.grad.detach())",
    "dist.broadcast(p.grad, 0), dist.all_reduce(p.grad), p.grad.div_(world_size())",
]
PARAMS = st.integers(0, 5)
ACTIONS = st.one_of(
    st.tuples(st.just("read"), st.sampled_from(READS), PARAMS),
    st.tuples(st.just("read alone"), st.sampled_from(READS), PARAMS),
    st.tuples(st.just("write"), st.sampled_from(WRITES), PARAMS),
    st.tuples(st.just("write"), st.sampled_from(WRITES), st.just(0)),
    st.tuples(st.just("backward"), st.booleans()),
    st.tuples(st.just("clip"), st.sampled_from([2, 1, "inf", "built in"])),
    st.tuples(st.just("zero_grad"), st.booleans(), st.booleans()),
    st.tuples(st.just("step")),
)


@torch.no_grad()
def evaluate(line, param, kept):
    return eval(line, {**globals(), "p": param, "kept": kept})


def as_numbers(value):
    if isinstance(value, list | tuple):
        return [as_numbers(each) for each in value]
    return None if value is None else torch.as_tensor(value).clone()


def run_actions(actions, optimizer_class, votes):
    model = make_model().double()  # so that long chains of edits stay within the tolerance
    pair, kept = Pair(optimizer_class, model=model), ([], [])
    pair.backward()
    with (
        mock.patch.object(full_grad, "NEGOTIATE_FROM_BYTES", 0 if votes else 1 << 30),
        graces(0.02),
    ):
        for action, *arguments in actions:
            if action == "backward":
                with pair.optimizer.no_sync() if arguments[0] else nullcontext():
                    pair.backward()
                if arguments[0]:  # views show only what has been averaged
                    pair.backward()
            elif action == "zero_grad":
                for side in pair.sides:
                    side[arguments[0]].zero_grad(set_to_none=arguments[1])
                pair.backward()
            elif action == "step":
                pair.step()
            elif action == "clip" and arguments == ["built in"]:
                pair.optimizer.clip_grad_norm(0.1)
                nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
            elif action == "clip":
                pair.clip(0.1, arguments[0])
            elif action != "read alone" or this_rank() == 1:
                line, place = arguments
                params = [list(model.parameters())[place] for model, _ in pair.sides]
                ours, theirs = map(evaluate, [line] * 2, params, kept)
                assert_close(as_numbers(ours), as_numbers(theirs))
                if "'grad'" in line and "/" in line:  # an assigned tensor is copied when averaged
                    pair.optimizer.clip_grad_norm(None)
        pair.check_gradients()
        assert_close(*map(as_numbers, kept))
    pair.step()
    pair.check()


def test_random_sequences_of_operations(pool3):
    @SEEDED
    @given(
        st.lists(ACTIONS, min_size=8, max_size=20),
        st.sampled_from([optim.SGD, Lamb]),
        st.booleans(),
    )
    def check(actions, optimizer_class, votes):
        pool3.run(run_actions, actions, optimizer_class, votes)

    check()


@pytest.mark.parametrize("votes", [False, True])
def test_every_operation_once(pool3, votes):
    for line in READS + WRITES:
        actions = [("read", line, 0), ("clip", 2), ("backward", False), ("read", line, 3)]
        pool3.run(run_actions, actions, optim.SGD, votes)


def run_other_kinds():
    def loss(net, step, rank):
        return net(torch.full((1, 2, 5, 5), rank + step / 3, dtype=net.weight.dtype)).abs().mean()

    for dtype in (torch.float32, torch.complex64):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 2, dtype=dtype).to(memory_format=torch.channels_last)
        pair = Pair(model=model, loss=loss)

        def edit(pair=pair):
            for each, _ in pair.sides:
                each.weight.grad.permute(0, 2, 3, 1).view(-1)[:5] *= 2
                each.weight.grad.flatten().zero_()  # a copy, in this memory format

        pair.train(between=edit)


def test_memory_formats_and_complex_numbers(pool):
    pool.run(run_other_kinds)


def run_logging_changes_nothing():
    weights = []
    for logs in (False, True):
        pair = Pair(optim.Adam, model=make_model().bfloat16())
        for step in range(3):
            pair.optimizer.zero_grad()
            square_loss(pair.model, step, this_rank()).backward()
            views = [p.grad.view(-1) for p in pair.model.parameters() if logs and this_rank() == 0]
            nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1)
            pair.optimizer.step()
            assert all(view.dtype == torch.bfloat16 for view in views)
        weights.append([pair.optimizer.full_weight(p) for p in pair.model.parameters()])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_views_on_one_rank_change_no_bit_of_the_result(pool2):
    pool2.run(run_logging_changes_nothing)


def run_lone_write():
    pair = Pair()
    pair.backward()
    if this_rank() == 0:
        pair.model[0].bias.grad.numpy()[-1] = 1
    with pytest.raises(RuntimeError, match="not both written to the gradient of parameter 1"):
        pair.optimizer.step()
    pair.train()


def test_a_write_on_one_rank_alone_is_refused(pool):
    pool.run(run_lone_write)


def run_early_write():
    pair = Pair()
    pair.backward()
    view = pair.model[0].bias.grad.view(-1)
    with pair.optimizer.no_sync():
        pair.backward()
    view.mul_(2)
    with pytest.raises(RuntimeError, match="had not been averaged"):
        pair.optimizer.step()


def test_a_write_through_a_view_that_lacks_part_of_the_gradient_is_refused(pool2):
    pool2.run(run_early_write)


def run_join():
    pair = Pair()

    def edit(model):
        for param in model.parameters():
            param.grad.add_(param.detach(), alpha=0.1)

    with Join([pair.optimizer]):
        for step in range(1 + 2 * this_rank()):
            pair.optimizer.zero_grad()
            square_loss(pair.model, step, this_rank()).backward()
            edit(pair.model)
            pair.optimizer.step()
    for step in range(3):
        pair.plain.zero_grad()
        reference_backward(
            pair.reference, step, lambda *args: square_loss(*args) * (args[1] <= 2 * args[2])
        )
        edit(pair.reference)
        pair.plain.step()
    pair.check()


def test_a_rank_that_has_run_out_of_inputs_takes_the_others_writes(pool2):
    pool2.run(run_join)


def run_memory():
    pair = Pair()
    pair.backward()
    weight = pair.model[0].weight

    def whole_bytes(before=pair.optimizer.memory_report().sharded.gradients):  # noqa: B008
        return pair.optimizer.memory_report().sharded.gradients - before

    for param in pair.model.parameters():
        param.grad.abs().max()
    assert whole_bytes() == param.nbytes
    weight.grad.add_(1)
    assert whole_bytes() == weight.nbytes
    pair.optimizer.step()
    assert whole_bytes() == 0
    view = weight.grad[0]
    assert whole_bytes() == weight.nbytes
    pair.optimizer.zero_grad()
    assert whole_bytes() == 0 and view.all()


def test_only_what_is_written_or_viewed_stays_whole(pool2):
    pool2.run(run_memory)


def run_habit(count):
    pair = Pair()
    with mock.patch.object(logging.getLogger("shardwise"), "info") as info:
        pair.train(6, between=lambda: [p.grad.sum() for p in [*pair.model.parameters()][:count]])
    return [call.args[0].startswith("This loop makes every") for call in info.call_args_list]


def test_a_loop_that_makes_every_gradient_whole_is_told_once(pool2):
    assert pool2.run(run_habit, 6) == [[True]] * 2
    assert pool2.run(run_habit, 5) == [[]] * 2


def run_compiled():
    pair = Pair()
    pair.backward()
    compiled = torch.compile(lambda grad: grad.abs().sum(), backend="aot_eager")
    assert_close(*(compiled(model[0].weight.grad) for model, _ in pair.sides))
    with mock.patch.object(GradientReader, "read", side_effect=AssertionError("made whole")):
        pair.wrapped = torch.compile(pair.model, backend="aot_eager")
        pair.backward()
    pair.step()
    pair.check()


def test_the_compiler_reads_a_gradient_only_where_the_script_does(pool2):
    pool2.run(run_compiled)


def run_shared_memory():
    pair = Pair()
    pair.train(between=lambda: [model.share_memory() for model, _ in pair.sides])
    assert pair.model[0].weight.grad.is_shared() and pair.model[0].weight.grad.data.is_shared()


def test_share_memory(pool2):
    pool2.run(run_shared_memory)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32])
def test_a_devices_checksum_sees_a_change_in_any_part(dtype):
    words = torch.arange(1, 12, dtype=dtype)
    edits = [words.roll(4), words.flip(0), *(words * (1 - 2 * (words == n)) for n in words)]
    with mock.patch.object(devices, "_WORDS_AT_ONCE", 4):
        sums = [devices._mixed_sum(each.to(dtype)).item() for each in (words, words, *edits)]
    assert sums[0] == sums[1] and len(set(sums)) == 1 + len(edits)
