"""Offload gives the resident update, to the bit."""

import copy
import functools
from unittest import mock

import pytest
import torch

import shardwise
from shardwise._optim import offload
from tests.core.pair import SMALL_BUCKETS, Pair
from tests.large_models.support import FEW_BUCKETS, Net
from tests.support.reference import reference_backward, square_loss, this_rank


class Counting(torch.optim.Optimizer):
    """Counts its calls in every place that classes do, and makes its state anew in each."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["count"] = self.state.get("count", torch.zeros(())).add_(1)
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            if params:
                group["step"] = group.get("step", 0) + 1
            for param in params:
                state = self.state[param]
                state["sums"] = [old + param.grad for old in state.get("sums", [0, 1])]
                count = self.calls + 2 * group["step"] + 4 * float(self.state["count"])
                param -= group["lr"] * state["sums"][0] / count


def _class(name):
    if name == "bitsandbytes":
        from bitsandbytes.optim import Adam8bit

        return lambda groups, lr: Adam8bit(groups, lr, min_8bit_size=16)
    if name == "torchao":
        from torchao.optim import AdamW8bit

        return lambda groups, lr: AdamW8bit(groups, lr, block_size=7)
    return Counting if name == "Counting" else getattr(torch.optim, name)


def run(name, dtype, options, device="cpu", resumes=False):
    """The weights and the state after four steps."""
    # How blocks and buckets follow one another does not depend on the class, so one has many.
    depth, cap = (4, SMALL_BUCKETS) if name == "AdamW" else (2, FEW_BUCKETS)
    model = Net(depth).to(device, dtype)

    def build():
        groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
        built = _class(name)(groups[: 1 if name == "Muon" else 2], lr=0.01)
        settings = {"bucket_cap_mb": cap, "max_grad_norm": 0.5, "module": model}
        return shardwise.shard_optimizer(built, **settings, **options)

    optimizer = build()
    with mock.patch.multiple(offload, _CPU_CHUNK=30, ACCELERATOR_CHUNK=30):
        for step in range(4):
            square_loss(model, step, this_rank()).backward()
            optimizer.step(), model.zero_grad()
            if step == 1 and resumes:
                saved = copy.deepcopy(optimizer.state_dict())
                (optimizer := build()).load_state_dict(saved)
    state = optimizer.state_dict()["state"]
    return (
        model.state_dict(),
        torch.utils._pytree.tree_map_only(torch.Tensor, _plain, state),
        optimizer,
    )


def _plain(tensor):
    return (tensor if type(tensor) is torch.Tensor else tensor.dequantize()).cpu()


@functools.cache
def _resident(name, dtype, stage, device, resumes):
    """Several settings have one stage. A pool's ranks all remember the same calls."""
    weights, state, _ = run(name, dtype, {"stage": stage}, device, resumes)
    return copy.deepcopy([weights, state])  # so that the model does not outlive its test


def same_as_resident(name, dtype, stage, offloads, device="cpu", resumes=False):
    with torch.compiler.set_stance("force_eager"):
        resident = _resident(name, dtype, stage, device, resumes)
        *offloaded, optimizer = run(
            name, dtype, {"stage": stage, **dict.fromkeys(offloads, True)}, device, resumes
        )
    torch.testing.assert_close(offloaded, resident, rtol=0, atol=0, check_device=False)
    return optimizer


CLASSES = [
    "AdamW",
    "SGD",
    "Adagrad",
    "NAdam",
    "Adafactor",
    "Muon",
    "Counting",
    "bitsandbytes",
    "torchao",
]
SETTINGS = {
    "optimizer": (2, ["offload_optimizer"]),
    "parameters": (3, ["offload_parameters"]),
    "both": (3, ["offload_optimizer", "offload_parameters"]),
}
ON_SEVERAL_RANKS = {
    **SETTINGS,
    "gradients": (2, ["offload_gradients"]),
    "all": (3, ["offload_optimizer", "offload_parameters", "offload_gradients"]),
}


def _same(*args, **kwargs):
    same_as_resident(*args, **kwargs)


@pytest.mark.parametrize("setting", ON_SEVERAL_RANKS)
@pytest.mark.parametrize("name", CLASSES)
def test_on_two_ranks(pool2, name, setting):
    # Each class and each setting meets both dtypes.
    is_wide = (CLASSES.index(name) + ON_SEVERAL_RANKS[setting][0]) % 2
    dtype = torch.float32 if is_wide else torch.bfloat16
    pool2.run(_same, name, dtype, *ON_SEVERAL_RANKS[setting])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["AdamW", "Muon", "Counting"])
def test_on_one_rank(name, setting):
    same_as_resident(name, torch.bfloat16, *SETTINGS[setting])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "bitsandbytes"])
def test_after_a_load(pool2, name, setting):
    pool2.run(_same, name, torch.bfloat16, *SETTINGS[setting], resumes=True)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_report_has_host_and_device_apart_as_estimated(setting):
    stage, offloads = SETTINGS[setting]
    options = dict.fromkeys(offloads, True)
    model = torch.nn.Linear(64, 64, bias=False).bfloat16()
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.Adam, stage=stage, module=model, **options
    )
    model(torch.ones(64).bfloat16()).sum().backward()
    optimizer.step()
    report = optimizer.memory_report()
    estimate = shardwise.estimate_memory(4096, 1, torch.bfloat16, stage, **options)
    assert report.host.parameters == estimate.host.parameters == 8192 * (stage == 3)
    assert (
        report.host.master_weights
        == estimate.host.master_weights
        == 16384 * (setting != "parameters")
    )
    assert abs(report.sharded.total - estimate.sharded.total) <= 4  # the step count
    assert report.host.total + report.sharded.total == report.unsharded.total
    assert "host" in str(report)


def test_a_failure_to_pin_says_how_much_is_needed():
    model, make = torch.nn.Linear(1024, 1024, bias=False).bfloat16(), torch.empty_like

    def empty_like(*args, **kwargs):
        if "pin_memory" in kwargs:
            raise RuntimeError("CUDA error: out of memory")
        return make(*args, **kwargs)

    message = r"pin 4\.0 MiB of host .* needs about 12\.0 MiB"
    with (
        mock.patch.object(torch, "empty_like", empty_like),
        pytest.raises(RuntimeError, match=message),
    ):
        shardwise.ShardedOptimizer(model.parameters(), torch.optim.Adam, offload_optimizer=True)


def _skips_an_overflow(setting, fused):
    stage, offloads = ON_SEVERAL_RANKS[setting]
    model, options = Net(), {"stage": stage, **dict.fromkeys(offloads, True)}
    pair = Pair(torch.optim.AdamW, model=model, options={**options, "module": model}, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(4):
        factor = torch.inf if step == 2 and this_rank() == 1 else 1
        scaler.scale(square_loss(model, step, this_rank()) * factor).backward()
        scaler.step(pair.optimizer), scaler.update()
        if step != 2:
            reference_backward(pair.reference, step)
            pair.plain.step()
        pair.zero_grad()
    assert scaler.get_scale() == 2
    pair.check()


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("setting", ON_SEVERAL_RANKS)
def test_a_loss_scaler_skips_an_overflow(pool2, setting, fused):
    pool2.run(_skips_an_overflow, setting, fused)
