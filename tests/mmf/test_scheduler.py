import warnings

import pytest
import torch

from shardwise.adapters.mmf import build_scheduler, registry

STEPS = {
    "use_warmup": True,
    "warmup_iterations": 2,
    "warmup_factor": 0.5,
    "lr_steps": [4, 6],
    "lr_ratio": 0.1,
}
STEP_RATES = [0.5, 0.75, 1, 1, 0.1, 0.1, 0.01, 0.01]


def sgd():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)


def rates(scheduler, updates=8):
    applied = []
    for _ in range(updates):
        applied.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return applied


def test_pythia_is_the_default_and_reads_the_training_section():
    config = {"training": {"lr_scheduler": True, **STEPS}}
    assert rates(build_scheduler(sgd(), config)) == pytest.approx(STEP_RATES)


def test_multi_step_reads_its_own_params():
    params = {**STEPS, "use_warmup": "yes", "lr_steps": ["6", 4e0], "lr_ratio": "1e-1"}
    config = {"scheduler": {"type": "multi_step", "params": params}}
    assert rates(build_scheduler(sgd(), config)) == pytest.approx(STEP_RATES)


@pytest.mark.parametrize("shape", ["linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3, 10])
def test_warmup_schedules_are_those_of_transformers(shape, warmup):
    from transformers import optimization

    params = {"num_warmup_steps": warmup, "num_training_steps": "${training.max_updates}"}
    config = {
        "scheduler": {"type": f"warmup_{shape}", "params": params},
        "training": {"max_updates": 10},
    }
    theirs = getattr(optimization, f"get_{shape}_schedule_with_warmup")(sgd(), warmup, 10)
    assert rates(build_scheduler(sgd(), config), 14) == pytest.approx(rates(theirs, 14))


def test_a_schedule_resumes_from_plain_data(tmp_path):
    config = {"training": STEPS}
    first, second = build_scheduler(sgd(), config), build_scheduler(sgd(), config)
    before = rates(first, 3)
    torch.save([first.optimizer.state_dict(), first.state_dict()], tmp_path / "state.pt")
    optimizer_state, state = torch.load(tmp_path / "state.pt", weights_only=True)
    second.optimizer.load_state_dict(optimizer_state)
    second.load_state_dict(state)
    assert before + rates(second, 5) == pytest.approx(STEP_RATES)


def test_a_schedule_that_is_switched_off_says_so():
    with pytest.warns(UserWarning, match="training.lr_scheduler is false"):
        scheduler = build_scheduler(sgd(), {"training": {"lr_scheduler": "false", **STEPS}})
    assert rates(scheduler) == [1] * 8
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build_scheduler(sgd(), {"training": {"lr_scheduler": False}})


def test_a_registered_scheduler():
    registry.register_scheduler("halving")(torch.optim.lr_scheduler.ExponentialLR)
    assert registry.get_scheduler_class("halving") is torch.optim.lr_scheduler.ExponentialLR
    config = {"scheduler": {"type": "halving", "params": {"gamma": "5e-1"}}}
    assert rates(build_scheduler(sgd(), config), 3) == [1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "warmup_cosin"}, "Did you mean 'warmup_cosine'"),
        ({"typ": "pythia"}, "Did you mean 'type'"),
        ({"type": "warmup_linear"}, "num_warmup_steps is required"),
        ({"type": "multi_step"}, "lr_steps is required"),
        ({"type": "multi_step", "params": {"lr_steps": 5}}, "must be a list"),
        ({"type": "multi_step", "params": {**STEPS, "lr_steps": [2]}}, "below all of lr_steps"),
        ({"type": "multi_step", "params": {**STEPS, "lr_ration": 1}}, "Did you mean 'lr_ratio'"),
        ({"params": STEPS}, "would ignore scheduler.params"),
        (
            {"type": "warmup_linear", "params": {"num_warmup_steps": 0.1, "num_training_steps": 9}},
            "num_warmup_steps must be a whole number",
        ),
    ],
)
def test_a_bad_schedule_is_named(section, message):
    with pytest.raises(ValueError, match=message):
        build_scheduler(sgd(), {"scheduler": section})
