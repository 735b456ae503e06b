"""What the library relies on in torch's private names. A torch upgrade should break here first."""

import gc
import re
import weakref

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from shardwise._comm.group import Group
from shardwise._utils import torch_private
from tests.support.launch import ROOT
from tests.support.pool import GROUP_TIMEOUT


def test_no_other_file_of_the_core_uses_a_private_torch_name():
    private = re.compile(r"\b(torch|dist)(\.\w+)*\._[a-zA-Z]")
    files = (ROOT / "src").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["torch_private.py"]


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_callback_waits_for_the_outermost_backward(depth):
    inner, outer, events = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []

    def nested(value, depth):
        if depth == 0:
            return value * inner
        return checkpoint(nested, value, depth - 1, use_reentrant=True)

    inner.register_post_accumulate_grad_hook(
        lambda _: torch_private.after_outermost_backward(lambda: events.append("end"))
    )
    outer.register_post_accumulate_grad_hook(lambda _: events.append("outer"))
    nested(outer * 2, depth).backward()
    assert events == ["outer", "end"]


def test_the_callback_is_freed_if_backward_raises():
    weight, callbacks = nn.Parameter(torch.ones(1)), []

    def hook(_):
        def callback():
            pytest.fail("called")

        callbacks.append(weakref.ref(callback))
        torch_private.after_outermost_backward(callback)
        del callback
        raise KeyError

    weight.register_post_accumulate_grad_hook(hook)
    with pytest.raises(KeyError):
        weight.sum().backward()
    assert callbacks[0]() is None


def test_accumulation_can_be_told_from_other_calls():
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.register_post_accumulate_grad_hook(
        lambda _: seen.append(torch_private.is_accumulating_gradient())
    )
    hidden = weight * 2
    hidden.register_hook(lambda _: seen.append(torch_private.is_accumulating_gradient()))
    hidden.backward()
    assert [*seen, torch_private.is_accumulating_gradient()] == [False, True, False]


def test_every_kind_of_optimizer_hook_is_known():
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))])
    hooks = {name for name in vars(optimizer) if name.endswith("_hooks")}
    assert hooks == set(torch_private._OPTIMIZER_HOOKS)


def run_distributed_facts():
    model = nn.Linear(2, 2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    averaged = torch_private.averaged_parameters(DistributedDataParallel(model))
    gc.collect()
    assert len(averaged) == 1 and averaged[0] is model.weight
    return Group.resolve(None).timeout


def test_ddp_parameters_and_the_group_timeout(pool2):
    assert pool2.run(run_distributed_facts) == [GROUP_TIMEOUT.total_seconds()] * 2


def test_any_other_holder_of_a_tensors_memory_is_seen():
    tensor = torch.ones(4)
    for hold in (torch.Tensor.detach, torch.Tensor.numpy, lambda each: each.data[1:]):
        assert not torch_private.shares_memory(tensor)
        holder = hold(tensor)
        assert torch_private.shares_memory(tensor)
        del holder


def test_a_schema_says_which_arguments_are_written():
    written = torch_private.written_arguments(torch.ops.aten.add.out)
    assert written == {"self": False, "other": False, "alpha": False, "out": True}
    assert not any(torch_private.written_arguments(torch.ops.aten.view.default).values())


def test_autocasts_copy_leads_back_to_its_weight():
    weight = nn.Parameter(torch.ones(2, 2))
    assert torch_private.cast_leaf(weight.bfloat16()) is weight
    assert torch_private.cast_leaf(weight * 2) is None
    assert torch_private.cast_leaf((weight * 2).bfloat16()) is None


def test_the_innermost_saved_tensor_hooks_can_be_read():
    hooks = torch.autograd.graph.saved_tensors_hooks
    assert torch_private.saved_tensor_hooks() is None
    with hooks(abs, repr), hooks(len, str):
        assert torch_private.saved_tensor_hooks() == (len, str)
