"""What shardwise changes in torch for the whole process: when, until when, and if it cannot."""

import gc
import inspect
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook
from torch.utils._foreach_utils import _foreach_supported_types

import shardwise
from shardwise._grads.grad_tensor import GradTensor
from shardwise._utils import overrides
from shardwise.adapters import deepspeed
from shardwise.integration import add_tensor_attribute
from tests.core.pair import Pair
from tests.model_parallel import models as parallel
from tests.support.launch import ROOT, run
from tests.support.pool import Pool

KERNELS = {
    "aten::copy_": "Negative",
    "aten::set_.source_Tensor": "Negative",
    "aten::detach": "Negative",
    "aten::alias": "Negative",
    "aten::_has_compatible_shallow_copy_type": "AutogradCPU",
    "c10d::allreduce_": "TESTING_ONLY_GenericMode",
}


@pytest.fixture(scope="module")
def ranks():
    """Ranks of its own, in which no other test has left an optimizer open."""
    with Pool(2) as pool:
        yield pool


def changes():
    """What differs from plain torch, as torch itself shows it."""
    found = {
        name
        for name, key in KERNELS.items()
        for line in torch._C._dispatch_dump(name).splitlines()
        if line.startswith(f"{key}:") and "fallthrough" not in line
    }
    body = [cell.cell_contents for cell in clip_grad_norm_.__closure__]
    others = {
        "clip": body != [clip_grad_norm_.__wrapped__],
        "foreach": GradTensor in _foreach_supported_types,
        "step hook": bool(_global_optimizer_pre_hooks),
        "new parameter": nn.Parameter.__new__.__module__ != nn.Parameter.__module__,
        "swap": not inspect.isbuiltin(torch._C._swap_tensor_impl),
        "ds_status": hasattr(torch.Tensor, "ds_status"),
    }
    return found | {name for name, is_changed in others.items() if is_changed}


class OwnSGD(optim.SGD):
    """Not torch's own, so it might communicate."""


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))


def trained(net, optimizer_class=optim.SGD, params=None, **options):
    params = net.parameters() if params is None else params
    optimizer = shardwise.ShardedOptimizer(params, optimizer_class, lr=0.1, module=net, **options)
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.ones(4)).sum().backward()
        optimizer.step()
    return optimizer


STAGE_2 = {"clip", "foreach"}
COPIES = {"aten::copy_", "aten::set_.source_Tensor"}
FEATURES = {
    "stage 2": (trained, STAGE_2),
    "stage 3": (
        lambda net: trained(net, stage=3),
        {*STAGE_2, *COPIES, "step hook", "new parameter"},
    ),
    "overlap": (
        lambda net: trained(net, overlap_gather=True),
        {*STAGE_2, "new parameter", *(name for name in KERNELS if "aten" in name)},
    ),
    "own class": (lambda net: trained(net, OwnSGD), {*STAGE_2, "c10d::allreduce_"}),
    "part": (lambda net: trained(net, params=net[0].parameters()), {*STAGE_2, "step hook"}),
}


def run_undone(feature):
    build, expected = FEATURES[feature]
    assert changes() == set()
    for _ in range(2):  # an override can be installed again
        nets = model(), model()
        first, second = map(build, nets)
        assert changes() == expected
        first.close()
        assert changes() == expected
        second.close()
        assert changes() == set()
    torch.testing.assert_close(*(torch.tensor(net[1].weight.tolist()) for net in nets))


@pytest.mark.parametrize("feature", FEATURES)
def test_torch_is_changed_only_as_needed_and_until_the_last_close(ranks, feature):
    ranks.run(run_undone, feature)


def run_deepspeed():
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
    config["optimizer"] = {"type": "SGD", "params": {"lr": 0.1}}
    _, optimizer, *_ = deepspeed.initialize(model=(net := model()), config=config)
    assert torch.ones(1).ds_status is net[0].weight.ds_status
    optimizer.close()
    assert changes() == set()


def test_deepspeeds_attribute_goes_with_the_last_sharded_model(ranks):
    ranks.run(run_deepspeed)


def run_entry_outlives_close():
    optimizer = trained(net := model(), stage=3)
    entry = net.state_dict()["0.weight"]
    net(torch.ones(4)).sum().backward()
    optimizer.step()  # the entry gives up its memory
    optimizer.close()
    assert changes() == COPIES
    with pytest.raises(RuntimeError, match="cannot see"):
        torch.empty(0).set_(entry)
    assert torch.equal(entry, net[0].weight)
    trained(model()).close()
    assert changes() == set()


def test_kernels_stay_while_a_tensor_still_needs_them(ranks):
    ranks.run(run_entry_outlives_close)


def run_view_outlives_close():
    optimizer = trained(net := model(), overlap_gather=True)
    with torch._C.DisableTorchFunctionSubclass():  # as from C++, which takes the negation along
        view = net[2].weight.view(-1)
    assert view.is_neg()
    optimizer.close()
    assert view.sum() == net[2].weight.sum()
    del optimizer, net, view
    gc.collect()
    trained(model()).close()
    assert changes() == set()


def test_a_view_of_a_weight_in_flight_is_right_after_close(ranks):
    ranks.run(run_view_outlives_close)


@contextmanager
def on_a_torch_where_it_has_no_effect(override):
    with mock.patch.multiple(override, _install=lambda undo: None, holds=None):
        yield
        assert override.holds is False
    gc.collect()


def run_refused(name, feature):
    with (
        on_a_torch_where_it_has_no_effect(getattr(overrides, name)),
        pytest.raises(RuntimeError, match=r"On torch .*, shardwise cannot see"),
    ):
        FEATURES[feature][0](model())


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("NEGATED_COPY", "stage 3"),
        ("PLAIN_STEP", "stage 3"),
        ("PLAIN_STEP", "part"),
        ("COLLECTIVES", "own class"),
    ],
)
def test_an_override_that_does_not_hold_is_refused(name, feature):
    with Pool(2) as pool:
        pool.run(run_refused, name, feature)


def run_swaps():
    mesh = parallel.mesh_of(dp=1, tp=2)
    net = parallel.parallelize(parallel.Transformer(), mesh["tp"])
    build = partial(shardwise.ShardedOptimizer, list(net.parameters()), optim.SGD)
    optimizer = build(process_group=mesh["dp"])
    assert "swap" in changes()
    optimizer.close()
    assert changes() == set()
    with (
        on_a_torch_where_it_has_no_effect(overrides.SWAPS),
        pytest.raises(RuntimeError, match=r"cannot see `model\.to.*stage=1"),
    ):
        build(process_group=mesh["dp"])


def test_swaps_are_seen_while_an_optimizer_has_dtensors():
    with Pool(2) as pool:
        pool.run(run_swaps)


def run_no_overlap(name):
    find = {"assignment": lambda: overrides.negated_assignment(torch.device("cpu"))}.get(name)
    expected = trained(plain := model())
    with on_a_torch_where_it_has_no_effect(find() if find else getattr(overrides, name)):
        optimizer = trained(net := model(), overlap_gather=True)
    assert {type(param) for param in net.parameters()} == {nn.Parameter}
    assert torch.equal(net[2].weight, plain[2].weight)
    optimizer.close()
    expected.close()


@pytest.mark.parametrize("name", ["NEGATED_COPY", "NEGATED_ALIAS", "assignment"])
def test_without_its_kernels_an_overlapped_step_waits_for_the_weights(ranks, name):
    ranks.run(run_no_overlap, name)


def run_unseen_clips(what):
    with ExitStack() as stack:
        for override in overrides.CLIPS, overrides.foreach_support(GradTensor):
            stack.enter_context(on_a_torch_where_it_has_no_effect(override))
        pair = Pair()
        pair.backward()
        pair.clip(0.1)
        pair.step()
        pair.check()
        optimizer = trained(net := model(), params=net[0].parameters())
        optimizer.zero_grad()
        net[0 if what == "own" else 1].weight.grad = torch.ones(4, 4)
        with pytest.raises(RuntimeError, match="cannot see whether torch's clips"):
            optimizer.step()


@pytest.mark.parametrize("what", ["own", "rest of the model"])
def test_if_clips_cannot_be_seen_only_assigned_gradients_are_refused(what):
    with Pool(2) as pool:
        pool.run(run_unseen_clips, what)


def test_the_step_hooks_trial_is_hidden_from_the_scripts_hooks():
    seen = []
    with (
        register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(optimizer)),
        ExitStack() as undo,
    ):
        overrides._hook_steps(undo)
        assert overrides._step_hook_works()
    assert seen == []


def test_an_attribute_that_tensors_have_is_not_replaced():
    with pytest.raises(ValueError, match="has an attribute 'shape' already"):
        add_tensor_attribute("shape", 1)


def test_importing_changes_nothing():
    script = "from tests.core.test_overrides import changes; assert changes() == set(), changes()"
    run([sys.executable, "-c", script])


def test_no_other_file_changes_torch():
    words = ("torch.library", "register_optimizer_step", "cell_contents", "setattr(Tensor")
    files = [file for folder in ("src", "adapters") for file in (ROOT / folder).rglob("*.py")]
    found = {file.name for file in files for word in words if word in file.read_text()}
    assert found - {"torch_private.py"} == {"overrides.py"}
