"""`offload_states` and `reload_states`. tests/accelerator shows where the tensors go."""

import pytest
import torch
from torch import nn

from shardwise.adapters import deepspeed
from shardwise.adapters.deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as Kind
from tests.support.reference import assert_close, batch, make_model, this_rank


def engine_of(stage, model=None, **zero):
    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
    config["zero_optimization"] = {"stage": stage, **zero}
    return deepspeed.initialize(model=model or make_model(), config=config)[0]


def trained(stage, include, zero, folder):
    engine, on_host = engine_of(stage, **zero), []
    for step in range(4):
        engine.backward(engine(batch(step, this_rank()).bfloat16()).float().square().mean())
        engine.step()
        if include != "nothing":
            engine.optimizer.offload_states(include=include, non_blocking=True)
            on_host.append(engine.memory_report().host)
            if step == 1:
                engine.save_checkpoint(folder)
                engine.load_checkpoint(folder)
            else:
                engine.reload_states()
    weights = [engine.optimizer.full_weight(param) for param in engine.parameters()]
    return weights, on_host, engine.memory_report().host


def same_as_resident(stage, include, zero, folder):
    weights, on_host, at_the_end = trained(stage, include, zero, folder)
    expected, _, expected_at_the_end = trained(stage, "nothing", zero, folder)
    assert_close(weights, expected)
    assert at_the_end == expected_at_the_end
    moves_weights = stage == 3 and include is None
    assert all(each.state and each.master_weights for each in on_host)
    assert all(bool(each.parameters) == moves_weights for each in on_host)


@pytest.mark.parametrize(
    ("stage", "include", "zero"),
    [
        *((stage, None, {}) for stage in range(4)),
        (3, [Kind.optim_states, Kind.contiguous_grad_buffer, Kind.hp_params, Kind.lp_grads], {}),
        (3, None, {"offload_optimizer": {"device": "cpu"}}),
    ],
)
def test_it_changes_no_number(pool2, tmp_path, stage, include, zero):
    pool2.run(same_as_resident, stage, include, zero, tmp_path)


def refusals():
    engine = engine_of(2)
    with pytest.raises(ValueError, match="Leave out lp_params"):
        engine.offload_states([Kind.lp_params, Kind.optim_states])
    with pytest.raises(ValueError, match="NVMe"):
        engine.offload_states(device="nvme")
    with pytest.raises(ValueError, match="'weights' is not a valid"):
        engine.offload_states(["weights"])
    engine.offload_states(device="none")
    assert engine.memory_report().host.total == 0
    with deepspeed.zero.Init(dtype=torch.bfloat16):
        models = nn.Linear(4, 4), nn.Linear(4, 4)
    first, _second = (engine_of(3, model) for model in models)
    with pytest.raises(RuntimeError, match="together with another optimizer's"):
        first.offload_states()
    assert first.memory_report().host.total == 0


def test_what_cannot_move_is_refused_and_nothing_moves(pool2):
    pool2.run(refusals)
