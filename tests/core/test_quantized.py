"""The optimizers of bitsandbytes and torchao, whose state is quantised."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise._utils.subclasses import plain_parts
from tests.core.pair import Pair
from tests.support.reference import assert_close, batch, this_rank


def optimizer_class(name):
    import bitsandbytes
    import torchao.optim

    package, _, name = name.partition(".")
    return getattr({"bnb": bitsandbytes.optim, "ao": torchao.optim}[package], name)


def wide_model():
    """Both packages quantise from 4,096 elements on."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 64), *(nn.Linear(64, 64) for _ in range(2)), nn.Linear(64, 3))


def same_loss(model, step, rank):
    """The mean over two ranks is then exact, and nothing rounds to another code."""
    return (model(batch(step, 0)) - 1).square().mean()


def codes(state):
    def flat(entry):
        wrapped = entry.get("__bnb_optimizer_quant_state__", {})
        values = {k: v for k, v in {**entry, **wrapped}.items() if v is not wrapped}
        return {key: (type(value).__name__, plain_parts(value)) for key, value in values.items()}

    found = {number: flat(entry) for number, entry in state["state"].items()}
    kinds = {(n, key): kind for n, entry in found.items() for key, (kind, _) in entry.items()}
    return kinds, {
        (n, key): parts for n, entry in found.items() for key, (_, parts) in entry.items()
    }


def assert_same_state(ours, theirs):
    (our_kinds, our_parts), (their_kinds, their_parts) = codes(ours), codes(theirs)
    assert our_kinds == their_kinds
    torch.testing.assert_close(our_parts, their_parts, rtol=0, atol=0)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@torch.compiler.set_stance("force_eager")
def _save_and_resume(name, stage, folder):
    model, kind = wide_model(), optimizer_class(name)
    options = {"stage": stage, "module": model}
    pair = Pair(kind, model=model, loss=same_loss, options=options).train(2)
    expected = pair.plain.state_dict()
    assert any(
        p.itemsize == 1
        for parts in codes(expected)[1].values()
        for p in parts
        if torch.is_tensor(p)
    )
    if this_rank() == 1:
        assert_same_state(pair.optimizer.state_dict(), expected)
    dist.barrier()
    assert_same_state(pair.optimizer.state_dict(), expected)
    pair.optimizer.consolidate_state_dict(to=-1)
    assert_same_state(saved := reloaded(pair.optimizer.state_dict()), expected)
    assert pair.optimizer.memory_report().unsharded.state < 6 * sum(
        map(torch.numel, model.parameters())
    )
    shardwise.save_checkpoint(folder, optimizer=pair.optimizer)

    def from_checkpoint(optimizer):
        shardwise.load_checkpoint(folder, optimizer=optimizer)

    expected = reloaded(expected)
    for load in (
        lambda optimizer: optimizer.load_state_dict(reloaded(saved)),
        lambda optimizer: optimizer.load_state_dict(reloaded(expected)),
        from_checkpoint,
    ):
        pair.optimizer.close()
        pair.optimizer = shardwise.ShardedOptimizer(model.parameters(), kind, lr=0.01, **options)
        load(pair.optimizer)
        pair.plain.load_state_dict(reloaded(saved))
        pair.train(1)
        assert_same_state(pair.optimizer.state_dict(), pair.plain.state_dict())


@pytest.mark.parametrize(
    ("name", "stage"),
    [("bnb.PagedAdamW8bit", 2), ("bnb.AdEMAMix8bit", 3), ("ao.AdamW8bit", 3), ("ao.AdamW4bit", 2)],
)
def test_the_state_is_read_saved_and_loaded_bit_for_bit(pool2, tmp_path, name, stage):
    pool2.run(_save_and_resume, name, stage, tmp_path / "saved")


def _overrides(way):
    from bitsandbytes.optim import AdamW8bit, GlobalOptimManager

    manager = GlobalOptimManager.get_instance()
    pair = Pair(AdamW8bit, model=wide_model(), loss=same_loss)
    try:
        for model, _ in pair.sides:
            if way == "module":
                manager.register_module_override(model[2], "weight", {"optim_bits": 32})
            else:
                manager.override_config(model[2].weight, "optim_bits", 32)
            if way == "place":
                manager.register_parameters(model.parameters())
                manager.pid2config.clear()
        pair.train(2)
    finally:
        manager.initialize()
    types = [pair.optimizer.full_state(pair.model[n].weight)["state1"].dtype for n in (1, 2)]
    assert types == [torch.uint8, torch.float32]


@pytest.mark.parametrize("way", ["module", "parameter", "place"])
def test_a_parameter_that_is_to_have_32_bits_has_them(pool2, way):
    pool2.run(_overrides, way)


class Rebinding(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                momentum = param.data - self.state[param].get("last", param.data)
                self.state[param]["last"] = param.data
                param.data = param.data - group["lr"] * param.grad + momentum / 2


def _new_memory(name, stage):
    model = wide_model()
    # bitsandbytes makes such a weight contiguous, as it does those of a channels-last model.
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    kind = optimizer_class(name) if name else Rebinding
    Pair(kind, model=model, loss=same_loss, options={"stage": stage, "module": model}).train(3)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", [None, "bnb.AdamW8bit"])
def test_a_class_that_gives_a_weight_new_memory(pool2, name, stage):
    pool2.run(_new_memory, name, stage)


def four_bit_layer(seed):
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(seed)
    return Linear4bit(64, 64, compress_statistics=True, quant_type="nf4").to("cpu")


def test_a_checkpoint_of_4_bit_weights_loads_or_says_why_not(tmp_path):
    saved, same = four_bit_layer(0), four_bit_layer(0)
    shardwise.save_checkpoint(tmp_path, model=saved)
    same.weight.data.zero_(), same.weight.quant_state.absmax.zero_(), same.bias.data.zero_()
    shardwise.load_checkpoint(tmp_path, model=same)
    assert_close(same.state_dict(), saved.state_dict())
    same.weight.quant_state.offset = same.weight.quant_state.offset * 1.0000002
    same.bias.data.zero_()
    with pytest.raises(shardwise.CheckpointError, match="quant_state"):
        shardwise.load_checkpoint(tmp_path, model=same)
    assert not same.bias.any()


def descend(param, grad, rate):
    param.sub_(grad * rate)


class Compiled(torch.optim.Optimizer):
    """As torchao's, which would take a minute to compile."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                update = torch.compile(descend, backend="eager", fullgraph=True)
                update(param.detach(), param.grad, group["lr"])


def _compiled():
    Pair(Compiled).train(2)


def test_a_class_that_compiles_its_update(pool2):
    pool2.run(_compiled)
