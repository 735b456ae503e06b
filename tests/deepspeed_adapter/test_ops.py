"""The optimizers of `deepspeed.ops`, against torch's or against their formulas."""

import pytest
import torch

from shardwise.adapters.deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from shardwise.adapters.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from shardwise.adapters.deepspeed.ops.lamb import FusedLamb
from shardwise.adapters.deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from tests.support.reference import assert_close, make_model, square_loss

OPTIONS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}


def trained(kind, **options):
    model = make_model()
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    optimizer = kind(model.parameters(), **options)
    for step in range(5):
        optimizer.zero_grad()
        square_loss(model, step, 0).backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize(
    ("kind", "mode"), [(FusedAdam, "adam_w_mode"), (DeepSpeedCPUAdam, "adamw_mode")]
)
def test_adam_is_adamw_with_no_decay_unless_told(kind, mode):
    assert_close(trained(kind), trained(torch.optim.AdamW, weight_decay=0))
    assert_close(trained(kind, **OPTIONS), trained(torch.optim.AdamW, **OPTIONS))
    assert_close(trained(kind, **OPTIONS, **{mode: False}), trained(torch.optim.Adam, **OPTIONS))


def after(kind, grads, **options):
    weight = torch.tensor([3.0, -4.0])
    optimizer = kind([weight], **options)
    for grad in grads:
        weight.grad = torch.tensor(grad)
        optimizer.step()
    return weight.tolist()


def test_adam_without_bias_correction():
    # The moments are 0.5 g and 0.01 g^2, so the step is 5 rates.
    weight = after(FusedAdam, [[2.0, -1.0]], lr=0.1, betas=(0.5, 0.99), bias_correction=False)
    assert weight == pytest.approx([2.5, -3.5])


def test_adagrad():
    options = {"lr": 0.05, "eps": 1e-4, "weight_decay": 0.1}
    assert_close(trained(DeepSpeedCPUAdagrad, **options), trained(torch.optim.Adagrad, **options))


@pytest.mark.parametrize("kind", [FusedLion, DeepSpeedCPULion])
def test_lion(kind):
    # The second step's signs are those of 0.5 * 0.1 * first + 0.5 * second.
    weight = after(kind, [[1.0, 1.0], [-0.05, -0.2]], lr=0.1, betas=(0.5, 0.9), weight_decay=1)
    assert weight == pytest.approx([(3 * 0.9 - 0.1) * 0.9 - 0.1, (-4 * 0.9 - 0.1) * 0.9 + 0.1])


@pytest.mark.parametrize(("most", "length"), [(10.0, 5 / 2**0.5), (2.0, 2.0)])
def test_lamb(most, length):
    # With these betas Adam's update is the gradient's sign, and the weight's norm is 5.
    weight = after(FusedLamb, [[2.0, -1.0]], lr=0.1, betas=(0.0, 0.0), max_coeff=most)
    assert weight == pytest.approx([3 - 0.1 * length, -4 + 0.1 * length])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (FusedAdam, {"amsgrad": True}),
        (FusedAdam, {"lr": -1}),
        (FusedLion, {"betas": (1, 0)}),
        (FusedLamb, {"max_grad_norm": 1.0}),
        (DeepSpeedCPUAdam, {"fp32_optimizer_states": False}),
    ],
)
def test_options_that_cannot_be_honoured(kind, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}|does not clip"):
        kind([torch.zeros(1)], **options)
