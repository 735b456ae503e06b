"""One DeepSpeed script, which runs on the real package and on the adapter."""

import copy
import importlib
import os

import torch
import torch.distributed as dist
from torch import nn

from tests.support.reference import batch

REAL, OURS = "deepspeed", "shardwise.adapters.deepspeed"
# torch_adam spares real DeepSpeed the compilation of its kernel.
ADAM = {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1, "torch_adam": True}}
SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def load(package, module=""):
    os.environ["DS_ACCELERATOR"] = "cpu"
    if package == REAL:
        os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()))
        os.environ["WORLD_SIZE"] = str(dist.get_world_size())
        torch.compiler.set_stance("force_eager")  # its Muon would compile for half a minute
        importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False
        # Its Muon iterates in 16 bits on the processors that have them, and in fp32 on the rest.
        muon = importlib.import_module("deepspeed.runtime.zero.muon.original_muon")
        muon.ns_compute_dtype = lambda ns_method: torch.float32
    return importlib.import_module(f"{package}.{module}".rstrip("."))


def config_of(stage=2, optimizer=ADAM, steps=1, zero=(), **more):
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": steps,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e3, **dict(zero)},
        "zero_allow_untested_optimizer": True,
        **({"optimizer": optimizer} if optimizer else {}),
        **more,
    }


class Net(nn.Module):
    """Odd sizes, a tied weight, a frozen layer and a buffer."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.frozen = nn.Linear(7, 13), nn.Linear(13, 5).requires_grad_(False)
        self.middle, self.again = nn.Linear(5, 5), nn.Linear(5, 5)
        self.again.weight = self.middle.weight
        self.lm_head = nn.Linear(5, 3)
        self.register_buffer("target", torch.tensor([1.0, -2.0, 3.0]))

    def forward(self, inputs):
        hidden = inputs.to(self.first.weight.dtype)
        for layer in (self.first, self.frozen, self.middle, self.again):
            hidden = layer(hidden).tanh()
        return (self.lm_head(hidden).float() - self.target).square().mean()


def two_groups(model):
    return [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 0.03, "weight_decay": 0},
    ]


def start(package, config, seed=0, groups=two_groups, **arguments):
    """Each rank starts from other weights, so that only the broadcast makes them agree."""
    model = Net(seed + dist.get_rank())
    return load(package).initialize(
        model=model, model_parameters=groups(model), config=copy.deepcopy(config), **arguments
    )[0]


def own_batch(step):
    return batch(step, dist.get_rank())


def share_of_six(step):
    """Two ranks and three see the same six rows between them."""
    return torch.cat([batch(step, 0), batch(step, 1)])[:6].chunk(dist.get_world_size())[
        dist.get_rank()
    ]


def observe(engine):
    norm = engine.get_global_grad_norm()
    return {
        "counters": [engine.global_steps, engine.micro_steps, engine.skipped_steps],
        "samples": engine.global_samples,
        "applied": engine.was_step_applied(),
        "boundary": engine.is_gradient_accumulation_boundary(),
        "rates": [float(rate) for rate in engine.get_lr()],
        "norm": None if norm is None else float(norm),
    }


def loop(engine, steps, data=own_batch, bare_backward=False, poisoned=()):
    history = []
    for step in steps:
        loss = engine(data(step))
        if step in poisoned and dist.get_rank() == 1:
            loss = loss * float("inf")
        if bare_backward:
            loss.backward()
        else:
            loss = engine.backward(loss)
        engine.step()
        history.append({"loss": loss.item(), **observe(engine)})
    return history


def weights_of(engine):
    package = OURS if type(engine).__module__.startswith(OURS) else REAL
    with load(package).zero.GatheredParameters(engine.module.parameters()):
        return {name: value.clone() for name, value in engine.module.state_dict().items()}


def masters_of(package, engine):
    read = load(package, "utils").safe_get_full_fp32_param
    return {name: read(p) for name, p in engine.module.named_parameters() if p.requires_grad}


def train(package, config, steps=8, groups=two_groups, **options):
    engine = start(package, config, groups=groups)
    history = loop(engine, range(steps), **options)
    return {"history": history, "weights": weights_of(engine)}


def assert_same(ours, theirs, tolerance=1e-5, where="result"):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            # DeepSpeed reports no norm for an fp32 run at stage 0.
            if not (key == "norm" and theirs[key] is None):
                assert_same(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(theirs, torch.Tensor | float):
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance / 10, msg=lambda text: f"{where}: {text}"
        )
    else:
        assert ours == theirs, where
