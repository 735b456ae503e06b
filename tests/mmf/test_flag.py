"""Several ranks: the flag changes memory and not the numbers."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from shardwise.adapters.mmf import build_optimizer, build_scheduler, clip_gradients, registry
from shardwise.integration import Controls, is_sharded
from tests.support.reference import (
    assert_close,
    assert_matches,
    assert_same_on_all_ranks,
    batch,
    make_model,
    reference_backward,
    square_loss,
)

SGD = {"lr": 0.1, "momentum": 0.9}
DECAYING = {"lr": "1e-2", "weight_decay": 0.1}
SKIPPING = "adam_w_skip_params_with_zero_grad"


def config_for(flag, name="SGD", params=SGD, **sharding):
    return {
        "optimizer": {
            "type": name,
            "params": params,
            "enable_state_sharding": flag,
            "sharding": sharding,
        },
        "scheduler": {
            "type": "warmup_cosine",
            "params": {"num_warmup_steps": 1, "num_training_steps": 6},
        },
        "training": {"clip_gradients": True, "max_grad_l2_norm": 0.5},
    }


def train(model, config, ddp=None, backward=None):
    """Returns the optimizer and the gradient norms."""
    if ddp == "before":
        model = DistributedDataParallel(model)
    optimizer = build_optimizer(model, config)
    scheduler = build_scheduler(optimizer, config)
    if ddp == "after":
        model = DistributedDataParallel(model)
    norms = []
    for step in range(5):
        optimizer.zero_grad(set_grads_to_None=True)
        if backward:
            backward(model, step)
        else:
            square_loss(model, step, dist.get_rank()).backward()
        norms.append(clip_gradients(model, optimizer, step, None, config).item())
        optimizer.step()
        scheduler.step()
    return optimizer, norms


def check_against_one_process(flag, ddp, make=make_model, **settings):
    model, reference = make(), make()
    optimizer, norms = train(model, config_for(flag, **settings), ddp)
    plain, expected = train(reference, config_for(False, **settings), backward=reference_backward)
    assert_close(norms, expected)
    assert_matches(model, reference)
    return optimizer, plain


def state_elements(optimizer):
    inner = getattr(optimizer, "local_optimizer", optimizer)
    values = [value for state in inner.state.values() for value in state.values()]
    return sum(value.numel() for value in values if torch.is_tensor(value))


def flips(flag, ddp):
    optimizer, plain = check_against_one_process(flag, ddp)
    return getattr(optimizer, "stage", None), state_elements(optimizer), state_elements(plain)


@pytest.mark.parametrize(
    ("flag", "ddp", "stage"),
    [(False, "before", None), (True, "before", 1), (True, "after", 1), (True, None, 2)],
)
def test_the_flag_changes_memory_and_not_the_numbers(pool, flag, ddp, stage):
    stages, held, whole = zip(*pool.run(flips, flag, ddp), strict=True)
    assert set(stages) == {stage}
    assert sum(held) == (whole[0] if flag else sum(whole))


def matrices():
    """The first layer's gradient is zero in one half, and the second's is in part."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12, bias=False), nn.Linear(12, 3, bias=False))
    model[0].register_forward_hook(lambda _, __, output: output * (torch.arange(12) < 3))
    return model


def runs_by_name(name):
    params = {"lr": "1e-2"} if name == "Adagrad" else DECAYING
    optimizer, plain = check_against_one_process(True, None, matrices, name=name, params=params)
    optimizer.consolidate_state_dict(recipient_rank=0)
    if dist.get_rank() == 0:
        stream = io.BytesIO()
        torch.save(optimizer.state_dict(), stream)
        stream.seek(0)
        assert_close(torch.load(stream, weights_only=True)["state"], plain.state_dict()["state"])


@pytest.mark.parametrize("name", ["adam_w", SKIPPING, "adamw", "Adamax", "Adagrad", "Adafactor"])
def test_optimizers_give_the_plain_weights_and_state(pool, name):
    pool.run(runs_by_name, name)


def runs_backend(backend):
    optimizer, _ = check_against_one_process(True, "before", backend=backend, max_grad_norm=0.1)
    return f"{type(optimizer).__module__}.{type(optimizer).__name__}"


@pytest.mark.parametrize(
    ("backend", "built"),
    [
        ("torch", "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer"),
        ("fairscale", "fairscale.optim.oss.OSS"),
    ],
)
def test_the_other_backends_are_the_real_classes(pool2, backend, built):
    assert pool2.run(runs_backend, backend) == [built] * 2


def passes_options():
    group = dist.new_group()
    scheme = [{"scale_factor": "1.0", "sharding_group": group, "group_size": 2}]
    options = {"stage": "2", "bucket_cap_mb": "1e-4", "max_grad_norm": 0.1, "reduce_dtype": "fp32"}
    optimizer, _ = check_against_one_process(
        True, None, process_group=group, sharding_scheme=scheme, **options
    )
    assert (optimizer.stage, optimizer.process_group) == (2, group)
    assert optimizer.grad_norm > 0.1


def test_the_options_under_sharding_reach_the_core(pool2):
    pool2.run(passes_options)


def large_model_options(sharding):
    optimizer, plain = check_against_one_process(True, None, **sharding)
    host = optimizer.memory_report().host
    weight = optimizer.param_groups[0]["params"][0]
    facts = optimizer.stage, is_sharded(weight), host.state > 0, host.parameters > 0
    return facts, state_elements(optimizer) / state_elements(plain)


@pytest.mark.parametrize(
    ("sharding", "facts", "copies"),
    [
        ({"stage": "3"}, (3, True, False, False), 1),
        ({"offload_optimizer": "cpu"}, (2, False, True, False), 1),
        ({"stage": 3, "offload_optimizer": 1, "offload_parameters": 1}, (3, True, True, True), 1),
        ({"shard_group_size": "2"}, (2, False, False, False), 2),
        ({"stage": 3, "shard_group_size": 2}, (3, True, False, False), 2),
    ],
    ids=str,
)
def test_stage_3_offload_and_hybrid_reach_the_core(pool4, sharding, facts, copies):
    found, shares = zip(*pool4.run(large_model_options, sharding), strict=True)
    assert found[0] == facts
    assert sum(shares) == pytest.approx(copies)


def gradients_and_blocks(sharding):
    optimizer, _ = check_against_one_process(True, None, **sharding)
    is_offloaded = optimizer.memory_report().host.gradients > 0
    return optimizer.stage, is_offloaded, Controls(optimizer).options.reshard_after_forward


@pytest.mark.parametrize(
    ("sharding", "facts"),
    [
        ({"offload_gradients": "cpu"}, (2, True, True)),
        ({"stage": 3, "reshard_after_forward": "no"}, (3, False, False)),
    ],
    ids=str,
)
def test_offloaded_gradients_and_kept_blocks_reach_the_core(pool2, sharding, facts):
    assert pool2.run(gradients_and_blocks, sharding) == [facts] * 2


def refuses_large_model_options():
    with pytest.raises(ValueError, match="Do not wrap the model"):
        train(make_model(), config_for(True, stage=3), "before")
    with pytest.raises((ValueError, RuntimeError), match=r"DistributedDataParallel|DDP"):
        train(make_model(), config_for(True, stage=3), "after")
    with pytest.raises(ValueError, match="shard_group_size"):
        train(make_model(), config_for(True, shard_group_size=3))


def test_stage_3_under_ddp_and_a_size_that_does_not_divide_are_refused(pool2):
    pool2.run(refuses_large_model_options, timeout=60)


class OwnClip(torch.optim.SGD):
    def __init__(self, params, lr=0.1, max_grad_norm=1.0):
        super().__init__([{**group, "max_grad_norm": max_grad_norm} for group in params], lr)


def keeps_own_option():
    registry.register_optimizer("own_clip")(OwnClip)
    params = {"max_grad_norm": 0.0}
    optimizer, _ = check_against_one_process(True, None, name="own_clip", params=params)
    assert optimizer.param_groups[0]["max_grad_norm"] == 0.0
    with pytest.raises(ValueError, match="its own max_grad_norm"):
        build_optimizer(make_model(), config_for(True, "own_clip", {"max_grad_norm": 1e-3}))


def test_an_option_named_like_one_of_the_core_stays_with_its_optimizer(pool2):
    pool2.run(keeps_own_option)


def clips_what_nothing_averages():
    model, config = make_model(), config_for(True, reduce_in_step=True)
    model.get_optimizer_parameters = lambda config: model[0].parameters()
    config["optimizer"]["allow_unused_parameters"] = True
    with pytest.raises(ValueError, match="never averaged"):
        train(model, config)


def test_gradients_that_nothing_averages_are_not_clipped(pool2):
    pool2.run(clips_what_nothing_averages)


def trains_in_bf16():
    sharded, plain, with_masters = (make_model().bfloat16() for _ in range(3))
    settings = {"name": "adam_w", "params": DECAYING}
    optimizer, _ = train(sharded, config_for(True, **settings), "before")
    train(plain, config_for(False, **settings), "before")
    assert_matches(sharded, plain)
    assert optimizer.memory_report().sharded.master_weights == 0
    optimizer, _ = train(with_masters, config_for(True, **settings, master_weights="yes"))
    assert optimizer.memory_report().sharded.master_weights > 0


def test_16_bit_weights_get_masters_only_on_request(pool2):
    pool2.run(trains_in_bf16)


class Normed(nn.Sequential):
    def __init__(self):
        torch.manual_seed(dist.get_rank())
        super().__init__(nn.Linear(7, 5).requires_grad_(False), nn.BatchNorm1d(5), nn.Linear(5, 3))

    def get_optimizer_parameters(self, config):
        return [param for param in self.parameters() if param.requires_grad]


def evaluates_as_under_ddp(stage):
    sharded, plain = Normed(), Normed()
    train(sharded, config_for(True, stage=stage))
    train(plain, config_for(False), "before")
    assert_same_on_all_ranks(sharded.state_dict().values())
    assert_close(sharded.eval()(batch(0, 0)), DistributedDataParallel(plain).eval()(batch(0, 0)))


@pytest.mark.parametrize("stage", ["auto", 3])
def test_without_ddp_buffers_and_frozen_layers_are_kept_equal(pool, stage):
    pool.run(evaluates_as_under_ddp, stage)


def joins():
    sharded, plain = Normed(), Normed()
    optimizer = build_optimizer(sharded, config_for(True))
    with Join([optimizer]):
        for step in range(2 + 2 * dist.get_rank()):
            optimizer.zero_grad()
            square_loss(sharded, step, dist.get_rank()).backward()
            optimizer.step()
    assert_same_on_all_ranks(sharded.state_dict().values())
    assert not torch.equal(sharded[2].weight, plain[2].weight)
    assert sharded[1].num_batches_tracked == 4


def test_uneven_inputs_with_buffers_do_not_hang(pool2):
    pool2.run(joins, timeout=60)


def refuses(fault):
    model, config = Normed(), config_for(True)
    last = dist.get_rank() == dist.get_world_size() - 1
    if fault == "name":
        config["optimizer"]["type"] = "SDG"
    elif fault == "LBFGS":
        config = config_for(True, "LBFGS", {})
    elif fault == "shape" and last:
        model[2] = nn.Linear(5, 4)
    elif fault == "buffer" and last:
        model.register_buffer("extra", torch.zeros(3))
    elif fault == "left out" and last:
        model.get_optimizer_parameters = lambda config: model[2].parameters()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises((ValueError, RuntimeError, TypeError)) as caught:
        build_optimizer(model, config)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("name", "Did you mean 'SGD'"),
        ("LBFGS", "LBFGS"),
        ("shape", "(4, 5)"),
        ("buffer", "extra"),
        ("left out", "1.weight"),
    ],
)
def test_an_error_reaches_every_rank_and_leaves_the_model_untouched(pool, fault, words):
    for message in pool.run(refuses, fault, timeout=60):
        assert words in message
