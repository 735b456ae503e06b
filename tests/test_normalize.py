"""`normalize_optimizer` on optimizers that the library did not build."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from shardwise import normalize_optimizer
from tests.deepspeed_adapter import script
from tests.support import forks
from tests.support.pool import Pool
from tests.support.reference import assert_close, make_model, square_loss

SPELLINGS = ["set_to_none", "set_grads_to_None"]


class OldSpelling(torch.optim.SGD):
    """As DeepSpeed's wrappers were up to 0.8.0."""

    def zero_grad(self, set_grads_to_None=True):
        super().zero_grad(set_to_none=set_grads_to_None)


class NoArgument(torch.optim.SGD):
    """As FusedAdam, whose constructor decides."""

    set_grad_none = True

    def zero_grad(self):
        super().zero_grad(set_to_none=self.set_grad_none)


class NoArgumentKeeping(NoArgument):
    set_grad_none = False


def assert_obeys_both_spellings(optimizer, params):
    for spelling in SPELLINGS:
        for drop in (False, True):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.zero_grad(**{spelling: drop})
            for param in params:
                assert param.grad is None if drop else not param.grad.any()
    with pytest.raises(ValueError, match="two spellings"):
        optimizer.zero_grad(set_to_none=True, set_grads_to_None=False)


@pytest.mark.parametrize("kind", [torch.optim.SGD, OldSpelling, NoArgument, NoArgumentKeeping])
def test_both_spellings_take_effect_and_the_default_stays(kind):
    params = list(make_model().parameters())
    built = kind(params, lr=0.1)
    optimizer = normalize_optimizer(built)
    assert optimizer is built
    assert type(optimizer) is kind
    assert_obeys_both_spellings(optimizer, params)
    params[0].grad = torch.ones_like(params[0])
    optimizer.zero_grad()
    assert (params[0].grad is None) == (kind is not NoArgumentKeeping)


def test_everything_else_passes_through():
    results = []
    for prepare in (normalize_optimizer, lambda optimizer: optimizer):
        model = make_model()
        optimizer = prepare(torch.optim.AdamW(model.parameters(), lr=0.1))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            optimizer.zero_grad(False)
            square_loss(model, step, 0).backward()
            optimizer.step()
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
        results.append((list(model.parameters()), optimizer.state_dict()["state"]))
    assert_close(*results)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_normalized_and_clears_its_own_gradients(clone):
    model = make_model()
    optimizer = normalize_optimizer(normalize_optimizer(NoArgument(model.parameters(), lr=0.1)))
    square_loss(model, 0, 0).backward()
    twin = clone(optimizer)
    assert_obeys_both_spellings(twin, twin.param_groups[0]["params"])
    assert all(param.grad.any() for param in model.parameters())


def test_a_dropped_optimizer_is_freed_at_once():
    torch.optim.SGD(make_model().parameters())  # the first one imports torch's compiler
    gc.disable()
    try:
        alive = weakref.ref(normalize_optimizer(torch.optim.SGD(make_model().parameters())))
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("wrong", [torch.optim.SGD, None, torch.nn.Linear(1, 1)])
def test_what_is_no_built_optimizer_is_refused(wrong):
    with pytest.raises(TypeError, match="needs a built optimizer"):
        normalize_optimizer(wrong)


def normalize_foreign_zero(package):
    params = list(make_model().parameters())
    if package == "torch":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(params, torch.optim.Adam, lr=0.1)
    else:
        from fairscale.optim import OSS

        optimizer = OSS(params, torch.optim.Adam, lr=0.1)
    assert_obeys_both_spellings(normalize_optimizer(optimizer), params)


@pytest.mark.parametrize("package", ["torch", "fairscale"])
def test_other_sharded_optimizers(pool2, package):
    pool2.run(normalize_foreign_zero, package)


def normalize_deepspeed():
    for stage in (1, 2):
        config = script.config_of(stage)
        engine = script.start(script.REAL, config)
        trainable = [param for param in engine.parameters() if param.requires_grad]
        assert_obeys_both_spellings(normalize_optimizer(engine.optimizer), trainable)
        script.loop(engine, range(3))
        assert_close(script.weights_of(engine), script.train(script.REAL, config, 3)["weights"])


def test_real_deepspeed():
    with Pool(2, server=forks.DEEPSPEED) as pool:  # importing DeepSpeed patches torch
        pool.run(normalize_deepspeed)
