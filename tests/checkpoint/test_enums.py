"""Enums in parameter groups and in `extra`."""

import enum
import gc
import re

import pytest
import torch

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise.adapters.cli import main
from tests.checkpoint.runs import Run, assert_equal, optimizer_for
from tests.checkpoint.test_recipe import load_by_recipe
from tests.support.reference import make_model


class Direction(enum.Enum):
    DOWN, UP = object(), object()


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Mode(str, enum.Enum):
    FAST = "fast"


class Walk(torch.optim.SGD):
    def __init__(self, params, lr, level=Level.LOW):
        super().__init__(params, lr=lr, momentum=0.5)
        self.defaults["level"] = self.param_groups[0]["level"] = level

    def step(self, closure=None):
        group = self.param_groups[0]
        group["maximize"] = group["level"] is Level.HIGH
        super().step()
        group["maximize"] = False


def walk(stage, level):
    model = make_model()
    return Run(model, optimizer_for(model.parameters(), stage, Walk, level=level))


def resume(path):
    unbroken = walk(2, Level.HIGH).train(range(2))
    unbroken.save(path)
    resumed = walk(2, Level.LOW)
    resumed.load(path)
    assert_equal(resumed.train(range(2, 4)).weights(), unbroken.train(range(2, 4)).weights())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_group_gets_the_very_member_back(pool2, tmp_path):
    pool2.run(resume, tmp_path)
    load_by_recipe(plain := walk(None, Level.LOW), tmp_path)
    assert plain.optimizer.param_groups[0]["level"] is Level.HIGH


def test_every_kind_of_enum_in_extra(tmp_path):
    members = [Direction.UP, Level.HIGH, Mode.FAST, re.IGNORECASE | re.DOTALL, re.RegexFlag(0)]
    save_checkpoint(tmp_path, extra={"members": members})
    loaded = load_checkpoint(tmp_path)["members"]
    assert all(ours is theirs for ours, theirs in zip(loaded, members, strict=True))


def test_a_class_that_has_moved_or_is_not_imported(tmp_path, capsys):
    def pace(module, names="SLOW QUICK"):
        return enum.Enum("Pace", names, module=module)

    walk(2, pace("old").QUICK).save(tmp_path, extra={"pace": pace("old").SLOW})
    gc.collect()
    assert main(["inspect", str(tmp_path)]) == 0
    assert 'pace = "Pace.SLOW"' in capsys.readouterr().out
    run = walk(2, (moved := pace("new")).SLOW)
    with pytest.warns(UserWarning, match="Import old before loading"):
        assert str(run.load(tmp_path)["pace"]) == "Pace.SLOW"
        with pytest.raises(CheckpointError, match=r"saved with Pace\.QUICK"):
            walk(2, pace("new", "SLOW").SLOW).load(tmp_path)
    assert run.optimizer.param_groups[0]["level"] is moved.QUICK
