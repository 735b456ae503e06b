"""What every optimizer that the library can return does, whichever interface it came from.

A source is a function `(model, use)`. It builds its optimizer as a user would, and calls `use` with
it. Frameworks are imported inside the sources, so only this file's own ranks pay for them.
"""

import copy
import functools
import io
import os
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise import adapters
from shardwise.adapters import bagua, deepspeed, fairscale, mmf, torch_zero, xla
from shardwise.adapters.deepspeed.ops import adam, lamb, lion
from tests.support import forks
from tests.support.pool import Pool
from tests.support.reference import (
    assert_matches,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)

# SGD shows a wrong scale, and its momentum tells a zero gradient from an absent one.
SGD = {"lr": 0.1, "momentum": 0.9}
plain_sgd = functools.partial(torch.optim.SGD, **SGD)


@dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    run_backward: Callable = torch.Tensor.backward
    step_name: str = "step"
    # Fabric's wrapper consolidates inside `state_dict`, so every rank calls that.
    state_dict_is_collective: bool = False
    # Accelerate's wrapper returns nothing from `step`, sharded or not.
    returns_loss: bool = True

    def backward(self, step):
        loss = square_loss(self.model, step, this_rank())
        self.run_backward(loss)
        return loss

    def step(self, *closure):
        return getattr(self.optimizer, self.step_name)(*closure)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model) if world_size() > 1 else model


def built_by(build, wrap=ddp, **options):
    return lambda model, use: use(Run(wrap(model), build(model.parameters()), **options))


def bare(model):
    return model


def of_class(cls, **options):
    return lambda params: cls(params, torch.optim.SGD, **options, **SGD)


class OldSpelling(torch.optim.SGD):
    def zero_grad(self, set_grads_to_None=True):
        super().zero_grad(set_grads_to_None)


class NoSpelling(torch.optim.SGD):
    def zero_grad(self):
        super().zero_grad()


def normalized(cls):
    return built_by(lambda params: shardwise.normalize_optimizer(cls(params, **SGD)))


def fairscale_wrapper(model, use):
    optimizer = fairscale.OSS(model.parameters(), **SGD)
    use(Run(fairscale.ShardedDataParallel(model, optimizer), optimizer))


def from_mmf(flag, backend="shardwise", wrap=ddp, kind="SGD", params=SGD):
    section = {"type": kind, "params": params, "enable_state_sharding": flag}
    config = {"optimizer": {**section, "sharding": {"backend": backend}}}
    return lambda model, use: use(Run(wrap(model), mmf.build_optimizer(model, config)))


def from_deepspeed(stage):
    def source(model, use):
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_clipping": 0,
            "zero_optimization": {"stage": stage},
        }
        engine, optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=plain_sgd, config=config
        )
        use(Run(engine, optimizer, engine.backward))

    return source


def from_fabric(strategy):
    def source(model, use):
        from tests.lightning_adapter.support import make_fabric

        fabric = make_fabric(strategy)
        pair = fabric.setup(model, plain_sgd(model.parameters()))
        use(Run(*pair, fabric.backward, state_dict_is_collective=True))

    return source


def from_trainer(strategy):
    def source(model, use):
        import lightning

        from tests.lightning_adapter.support import make_trainer

        class Manual(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model, self.automatic_optimization = model, False

            def configure_optimizers(self):
                return plain_sgd(model.parameters())

            def training_step(self, _):
                use(Run(model, self.optimizers(), self.manual_backward))

        batches = torch.utils.data.DataLoader([0] * world_size())
        make_trainer(strategy, max_epochs=1).fit(Manual(), batches)

    return source


def from_accelerator(stage, through_trainer=False):
    def source(model, use):
        from accelerate.state import AcceleratorState, GradientState
        from transformers import TrainingArguments

        from shardwise.adapters.transformers import ShardedAccelerator, ShardedTrainer

        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        sharding = {"stage": stage}
        if through_trainer:
            arguments = TrainingArguments(os.environ["CONTRACT_FOLDER"], use_cpu=True)
            accelerator = ShardedTrainer(model, arguments, sharding=sharding).accelerator
        else:
            accelerator = ShardedAccelerator(cpu=True, sharding=sharding)
        pair = accelerator.prepare(model, plain_sgd(model.parameters()))
        use(Run(*pair, accelerator.backward, returns_loss=False))

    return source


def fused(build):
    return lambda params: bagua.fuse_optimizer(build(params))


def sharded(params):
    return shardwise.shard_optimizer(plain_sgd(params))


def mmf_adam_w(params):
    return mmf.registry.get_optimizer_class("adam_w")(params, lr=0.01)


# The library's own update rules. Their arithmetic has tests of its own.
RULES = {
    "deepspeed-FusedAdam": adam.FusedAdam,
    "deepspeed-DeepSpeedCPUAdam": adam.DeepSpeedCPUAdam,
    "deepspeed-FusedLamb": lamb.FusedLamb,
    "deepspeed-FusedLion": lion.FusedLion,
}
PLAIN = {**RULES, "mmf-adam_w": mmf_adam_w}
FRAMEWORK_FREE = {
    "core-stage1": built_by(of_class(shardwise.ShardedOptimizer)),
    "core-stage2": built_by(of_class(shardwise.ShardedOptimizer), bare),
    "core-shard_optimizer": built_by(sharded, bare),
    "core-normalized": normalized(torch.optim.SGD),
    "core-normalized-old-spelling": normalized(OldSpelling),
    "core-normalized-no-spelling": normalized(NoSpelling),
    "torch_zero": built_by(of_class(torch_zero.ZeroRedundancyOptimizer)),
    "fairscale-ddp": built_by(of_class(fairscale.OSS)),
    "fairscale-wrapper": fairscale_wrapper,
    "xla": built_by(of_class(xla.ZeroRedundancyOptimizer, grad_clipping=False), bare),
    "bagua": built_by(fused(plain_sgd), step_name="fuse_step"),
    "bagua-sharded": built_by(fused(sharded), bare, step_name="fuse_step"),
    "mmf-unsharded": from_mmf(False),
    "mmf-adam_w": from_mmf(False, kind="adam_w", params={"lr": 0.01}),
    **{name: built_by(rule) for name, rule in RULES.items()},
}
# Sharded by another library, which `save_checkpoint` refuses.
FOREIGN = {"mmf-torch": from_mmf(True, "torch"), "mmf-fairscale": from_mmf(True, "fairscale")}
SOURCES = {
    **FRAMEWORK_FREE,
    **FOREIGN,
    "mmf-stage1": from_mmf(True),
    "mmf-stage2": from_mmf(True, wrap=bare),
    **{f"deepspeed-stage{stage}": from_deepspeed(stage) for stage in (0, 1, 2, 3)},
    **{f"lightning-fabric-stage{n}": from_fabric(f"shardwise_stage_{n}") for n in (1, 2, 3)},
    **{f"lightning-trainer-stage{n}": from_trainer(f"shardwise_stage_{n}") for n in (1, 2, 3)},
    **{f"transformers-accelerator-stage{stage}": from_accelerator(stage) for stage in (1, 2)},
    "transformers-trainer": from_accelerator(1, through_trainer=True),
}


class Check:
    """One source beside the reference."""

    def __init__(self, name):
        self.name, self.reference = name, make_model()
        self.plain = PLAIN.get(name, plain_sgd)(self.reference.parameters())

    def using(self, use, model=None):
        model, calls = model or make_model(), []

        def use_and_compare(run):
            use(run)
            assert_matches(model, self.reference)
            calls.append(run)

        SOURCES[self.name](model, use_and_compare)
        assert len(calls) == 1

    def backward(self, run, step):
        run.optimizer.zero_grad()
        run.backward(step)
        self.plain.zero_grad()
        reference_backward(self.reference, step)

    def train(self, run, steps):
        for step in steps:
            self.backward(run, step)
            run.step()
            self.plain.step()


def zero_grad(check):
    def use(run):
        check.train(run, [0])
        for spelling in ("set_to_none", "set_grads_to_None"):
            for drop in (True, False):
                check.backward(run, 1)
                run.optimizer.zero_grad(**{spelling: drop})
                for param in run.model.parameters():
                    assert param.grad is None if drop else param.grad.norm() == 0
                check.plain.zero_grad(set_to_none=drop)
                run.step()
                check.plain.step()
        with pytest.raises(ValueError, match="two spellings"):
            run.optimizer.zero_grad(set_to_none=True, set_grads_to_None=False)

    check.using(use)


def closure(check):
    def use(run):
        for step in range(2):
            losses = []

            def evaluate(step=step, losses=losses):
                run.optimizer.zero_grad()
                losses.append(run.backward(step))
                return losses[-1]

            with torch.no_grad():
                returned = run.step(evaluate)
            assert len(losses) == 1
            assert returned is (losses[0] if run.returns_loss else None)
            check.plain.zero_grad()
            reference_backward(check.reference, step)
            check.plain.step()

    check.using(use)


def scheduler(check):
    def use(run):
        assert isinstance(run.optimizer, torch.optim.Optimizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module=r"torch\.optim\.lr_scheduler")
            warnings.filterwarnings("error", message=".*(lr_scheduler|rate scheduler).*")
            schedulers = [
                torch.optim.lr_scheduler.StepLR(each, 1, 0.5)
                for each in (run.optimizer, check.plain)
            ]
            for step in range(3):
                check.train(run, [step])
                for each in schedulers:
                    each.step()
        assert run.optimizer.param_groups[0]["lr"] == check.plain.param_groups[0]["lr"]

    check.using(use)


def before_saving(check, run):
    check.train(run, range(2))
    for optimizer in (run.optimizer, check.plain):
        optimizer.param_groups[0]["lr"] /= 2


def state_dict(check):
    """Rank 0 saves in plain format, which a plain optimizer resumes too."""
    model, saved = make_model(), [None]

    def save(run):
        before_saving(check, run)
        if hasattr(run.optimizer, "consolidate_state_dict"):
            run.optimizer.consolidate_state_dict()
        if this_rank() == 0 or run.state_dict_is_collective:
            torch.save(run.optimizer.state_dict(), stream := io.BytesIO())
            saved[0] = stream.getvalue()
        if world_size() > 1:
            dist.broadcast_object_list(saved)

    def resume(run):
        run.optimizer.load_state_dict(torch.load(io.BytesIO(saved[0]), weights_only=True))
        check.train(run, range(2, 4))

    check.using(save, model)
    resumed, unsharded = make_model(), copy.deepcopy(check.reference)
    resumed.load_state_dict(model.state_dict())
    check.using(resume, resumed)

    plain = PLAIN.get(check.name, plain_sgd)(unsharded.parameters())
    plain.load_state_dict(torch.load(io.BytesIO(saved[0]), weights_only=True))
    for step in range(2, 4):
        plain.zero_grad()
        reference_backward(unsharded, step)
        plain.step()
    assert_matches(unsharded, check.reference)


def checkpoint(check):
    path = os.path.join(os.environ["CONTRACT_FOLDER"], "checkpoint")
    first, second = make_model(), make_model(seed=1)

    def save(run):
        before_saving(check, run)
        if check.name in FOREIGN:
            with pytest.raises(TypeError, match="sharded by another library"):
                shardwise.save_checkpoint(path, model=first, optimizer=run.optimizer)
        else:
            shardwise.save_checkpoint(path, model=first, optimizer=run.optimizer)

    def resume(run):
        shardwise.load_checkpoint(path, model=second, optimizer=run.optimizer)
        check.train(run, range(2, 4))

    check.using(save, first)
    if check.name not in FOREIGN:
        check.using(resume, second)


CLAUSES = [zero_grad, closure, scheduler, state_dict, checkpoint]


def _on_a_rank(clause, name, folder):
    # Accelerate finds the ranks in torchrun's variables, and then uses the existing group.
    rank, size = str(this_rank()), str(world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    os.environ.update(DS_ACCELERATOR="cpu", CONTRACT_FOLDER=folder)
    clause(Check(name))


@pytest.fixture(scope="module")
def ranks():
    """Ranks of their own, since frameworks leave state behind."""
    server = forks.Server(forks.LIGHTNING, "transformers.trainer", env={"HF_HUB_OFFLINE": "1"})
    with Pool(2, server=server, slow_to_start=True) as pool:
        yield pool


@pytest.mark.parametrize("clause", CLAUSES)
@pytest.mark.parametrize("name", SOURCES)
def test_on_two_ranks(ranks, name, clause, tmp_path):
    ranks.run(_on_a_rank, clause, name, str(tmp_path))


@pytest.mark.parametrize("clause", CLAUSES)
@pytest.mark.parametrize("name", FRAMEWORK_FREE)
def test_with_no_process_group(name, clause, tmp_path, monkeypatch):
    monkeypatch.setenv("CONTRACT_FOLDER", str(tmp_path))
    clause(Check(name))


def test_every_adapter_has_a_source():
    modules = {module.name for module in pkgutil.iter_modules(adapters.__path__)}
    public = {name for name in modules if not name.startswith("_")} - {"cli"}
    assert public | {"core"} == {name.partition("-")[0] for name in SOURCES}
