"""None, "auto" or a wrong type as an argument: the error names it, on every rank."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardwise import CheckpointError
from shardwise.adapters.deepspeed.runtime import lr_schedules
from shardwise.adapters.deepspeed.utils import zero_to_fp32
from tests.deepspeed_adapter import script
from tests.deepspeed_adapter.script import OURS, config_of

REQUIRED = {"total_num_steps": 2000, "cycle_min_lr": 0.01, "cycle_max_lr": 0.1}
TAKE_NONE = {
    *("warmup_max_lr", "cycle_second_step_size", "cycle_second_stair_count"),
    *("cycle_momentum", "lr_range_test_staircase"),
}


def adam():
    return torch.optim.Adam([torch.zeros(1)], lr=0.5)


@pytest.mark.parametrize("name", lr_schedules.VALID_LR_SCHEDULES)
def test_every_argument_of_a_schedule(name):
    kind, optimizer = getattr(lr_schedules, name), adam()
    _, *arguments = inspect.signature(kind).parameters
    good = {key: value for key, value in REQUIRED.items() if key in arguments}
    for argument in arguments:
        bad = ["auto", "1", {}, [None], float("nan"), *([] if argument in TAKE_NONE else [None])]
        for value in bad:
            with pytest.raises(ValueError, match=rf"^{argument}(\[0\])? must be"):
                kind(optimizer, **{**good, argument: value})
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.999)
    with pytest.raises(TypeError, match="needs an optimizer"):
        kind(None, **good)
    scheduler = kind(optimizer, **good)
    with pytest.raises(ValueError, match=r'given to step.*Nothing fills in "auto"'):
        scheduler.step("auto")
    for state in (None, {}, {"last_batch_iteration": None}):
        with pytest.raises(ValueError, match="last_batch_iteration"):
            scheduler.load_state_dict(state)
    assert scheduler.last_batch_iteration == -1


def test_a_schedule_takes_any_kind_of_number_and_a_wrapped_optimizer():
    scheduler = lr_schedules.WarmupLR(
        SimpleNamespace(optimizer=adam()), np.float32(0), torch.tensor(1.0), np.int64(4), "linear"
    )
    scheduler.step(torch.tensor(1))
    assert scheduler.get_last_lr() == [0.25]
    assert type(scheduler.state_dict()["last_batch_iteration"]) is int


def bad_values(function):
    """Each argument of a function, with each value that it must refuse."""
    for name, argument in inspect.signature(function).parameters.items():
        if isinstance(argument.default, bool):
            values = ["auto", []]
        elif argument.default is None:
            values = [True, b"bytes"]
        else:
            values = [[1], *([] if name == "max_shard_size" else [None, 3])]
        yield from ((name, value) for value in values)


def good_values(function, folder):
    good = dict.fromkeys(["save_dir", "load_dir", "checkpoint_dir", "output_dir"], folder)
    good |= {"model": script.Net(), "checkpoint": {"module": script.Net().state_dict()}}
    return {name: good[name] for name in inspect.signature(function).parameters if name in good}


def pass_bad_values(folder):
    engine = script.start(OURS, config_of(3, zero={"gather_16bit_weights_on_model_save": True}))
    # Only rank 1 is wrong in a collective call, and rank 0 must not wait for it.
    for method in (engine.save_checkpoint, engine.load_checkpoint, engine.load_module_state_dict):
        good = good_values(method, folder)
        if "checkpoint" in good:
            good["fetch_z3_params"] = True
        for name, value in bad_values(method):
            if (name, value) == ("fetch_z3_params", []):
                continue  # rank 1 would make the call that is not collective
            error = ValueError if dist.get_rank() else CheckpointError
            with pytest.raises(error, match=f"{name} must be"):
                method(**{**good, **({name: value} if dist.get_rank() else {})})
    for method in (engine.save_16bit_model, engine.module_state_dict):
        for name, value in bad_values(method):
            with pytest.raises(ValueError, match=f"{name} must be"):
                method(**{**good_values(method, folder), name: value})
    assert not any(folder.iterdir())
    script.loop(engine, range(1))
    engine.save_checkpoint(folder, 5)
    return engine.load_checkpoint(folder)[0]


def test_every_argument_of_the_checkpoint_methods(pool2, tmp_path):
    assert pool2.run(pass_bad_values, tmp_path) == [str(tmp_path / "5")] * 2


@pytest.mark.parametrize("name", zero_to_fp32.__all__)
def test_every_argument_of_zero_to_fp32(name, tmp_path):
    function = getattr(zero_to_fp32, name)
    for argument, value in bad_values(function):
        with pytest.raises(ValueError, match=f"{argument} must be"):
            function(**{**good_values(function, tmp_path), argument: value})
