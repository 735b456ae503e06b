"""torch's own recipe: `get_state_dict`, `dcp.save`, `dcp.load` and `set_state_dict`."""

import contextlib
import pickle
import re

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import MultiStepLR

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise.adapters.cli import main
from shardwise.integration import open_checkpoint
from tests.checkpoint.runs import Run, Tagger, assert_equal, flip_byte, optimizer_for
from tests.checkpoint.test_refusals import MakesAFolder, assert_refused
from tests.support.reference import assert_close, make_model, this_rank, world_size

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def build(stage, seed=0, make=make_model, dtype=torch.float32, **options):
    """`stage` may also be None for DDP, or "fsdp"."""
    model = make(seed).to(dtype)
    if stage == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (world_size(),)))
    elif stage in (None, 1) and world_size() > 1:
        model = DistributedDataParallel(model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        {"params": [p for p in model.parameters() if p.dim() > 1]},
    ]
    options |= {"module": model} if stage == 3 else {}
    return Run(model, optimizer_for(groups, None if stage == "fsdp" else stage, **options))


def state_of(run, options=None):
    model, optimizer = get_state_dict(run.model, run.optimizer, options=options)
    return {"model": model, "optimizer": optimizer}


def save_by_recipe(run, path, options=None):
    dcp.save(state_of(run, options), checkpoint_id=path)


def load_by_recipe(run, path, options=None):
    dcp.load(state := state_of(run, options), checkpoint_id=path)
    given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(run.model, run.optimizer, **given, options=options)


def first_half(stage, save, path, *arguments, **options):
    run = build(stage, **options).train(range(2))
    save(run, path, *arguments)
    run.train(range(2, 4))
    return None if stage == "fsdp" else run.weights()


def second_half(stage, load, path, *arguments, **options):
    run = build(stage, seed=1, **{"lr": 0.5, **options})
    load(run, path, *arguments)
    return run.train(range(2, 4)).weights()


def expected(first, second, **options):
    return build(None, **options).follow(range(2), first).follow(range(2, 4), second).weights()


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("options", [None, FLAT], ids=["nested", "flat"])
def test_the_recipe_resumes_our_optimizer_on_any_ranks(pool2, pool3, tmp_path, stage, options):
    arguments = (tmp_path, options)
    unbroken = pool2.run(first_half, stage, save_by_recipe, *arguments)
    assert_equal(pool2.run(second_half, stage, load_by_recipe, *arguments), unbroken)
    assert_close(pool3.run(second_half, stage, load_by_recipe, *arguments), [expected(2, 3)] * 3)
    assert_close(second_half(None, load_by_recipe, *arguments), expected(2, 1))


def save_on_rank_0(run, path):
    state = state_of(run, StateDictOptions(full_state_dict=True, cpu_offload=True))
    if this_rank() == 0:
        torch.save(state, path)


def load_on_rank_0(run, path):
    state = torch.load(path) if this_rank() == 0 else {"model": {}, "optimizer": {}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(run.model, state["model"], options=options)
    set_optimizer_state_dict(run.model, run.optimizer, state["optimizer"], options=options)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_recipe_for_one_file(pool2, tmp_path, stage):
    unbroken = pool2.run(first_half, stage, save_on_rank_0, tmp_path / "run.pt")
    assert_equal(pool2.run(second_half, stage, load_on_rank_0, tmp_path / "run.pt"), unbroken)


def one_layer(seed):
    return make_model(seed)[:1]


def load_twice(run, *arguments):
    load_by_recipe(run, *arguments)
    load_by_recipe(run, *arguments)


@pytest.mark.parametrize(("stage", "form"), [(1, None), (2, FLAT), (3, None)])
def test_a_rank_that_holds_no_state(pool3, tmp_path, stage, form):
    """The recipe steps an optimizer whose `state` is empty, which all ranks must do or none."""
    options = {"make": one_layer, "kind": torch.optim.Adafactor}
    unbroken = pool3.run(first_half, stage, save_by_recipe, tmp_path, form, **options)
    assert_close(unbroken, [expected(3, 3, **options)] * 3)
    assert_equal(pool3.run(second_half, stage, load_twice, tmp_path, form, **options), unbroken)


@pytest.mark.parametrize("load", [load_by_recipe, Run.load])
@pytest.mark.parametrize("stage", [2, 3])
def test_masters_travel_with_the_recipe(pool2, tmp_path, stage, load):
    options = {"dtype": torch.bfloat16, "offload_optimizer": stage == 3}
    unbroken = pool2.run(first_half, stage, save_by_recipe, tmp_path, **options)
    assert_equal(pool2.run(second_half, stage, load, tmp_path, **options), unbroken)


def test_masters_that_a_plain_optimizer_has_carried_along_are_not_taken(tmp_path):
    sharded, plain = build(2, dtype=torch.bfloat16).train(range(2)), build(None)
    save_by_recipe(sharded, tmp_path / "sharded")
    masters = list(map(sharded.optimizer.full_weight, sharded.model.parameters()))
    assert_equal(list(open_checkpoint(tmp_path / "sharded").weights().values()), masters)
    plain.optimizer.load_state_dict(sharded.optimizer.state_dict())
    save_by_recipe(plain.train(range(2)), tmp_path / "plain")
    assert_equal(list(open_checkpoint(tmp_path / "plain").weights().values()), plain.weights())
    sharded.load(tmp_path / "plain")
    masters = list(map(sharded.optimizer.full_weight, sharded.model.parameters()))
    assert_equal(masters, plain.weights())


def flat_with_masters(path):
    first_half(2, save_by_recipe, path, FLAT, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="flatten_optimizer_state_dict"):
        second_half(2, load_by_recipe, path, FLAT, dtype=torch.bfloat16)


def test_the_flat_form_drops_masters_with_a_warning(pool2, tmp_path):
    pool2.run(flat_with_masters, tmp_path)


@pytest.mark.parametrize("stage", [None, 1, 2, 3])
def test_the_recipe_resumes_a_plain_optimizer_from_our_checkpoint(pool2, pool3, tmp_path, stage):
    pool2.run(first_half, stage, Run.save, tmp_path)
    assert_close(pool3.run(second_half, None, load_by_recipe, tmp_path), [expected(2, 3)] * 3)
    assert_close(pool2.run(second_half, 2, load_by_recipe, tmp_path), [expected(2, 2)] * 2)


def test_the_recipe_reads_a_rate_that_is_a_tensor(tmp_path):
    unbroken = first_half(2, Run.save, tmp_path, lr=torch.tensor(0.01))
    assert_close(second_half(None, load_by_recipe, tmp_path, lr=torch.tensor(0.5)), unbroken)


def save_as_the_tutorial(run, path):
    state = state_of(run)
    app = {"model": state["model"], "optim": state["optimizer"], "epoch": 7}
    dcp.save({"app": app, "step": 2}, checkpoint_id=path)


def load_from_the_tutorial(run, path):
    assert run.load(path) == {"epoch": 7, "step": 2}


@pytest.mark.parametrize("origin", [None, "fsdp"], ids=["ddp", "fsdp2"])
def test_a_run_moves_to_us(pool2, pool4, tmp_path, origin):
    """On four ranks, FSDP2 leaves one with nothing of the last layer."""
    pool4.run(first_half, origin, save_as_the_tutorial, tmp_path)
    for stage in (1, 2, 3):
        resumed = pool2.run(second_half, stage, load_from_the_tutorial, tmp_path)
        assert_close(resumed, [expected(4, 2)] * 2)
    assert_close(second_half(None, load_from_the_tutorial, tmp_path), expected(4, 1))


class Counted(Tagger):
    passes = 0

    def get_extra_state(self):
        return {"passes": self.passes, "mask": torch.ones(2)}

    def set_extra_state(self, state):
        self.passes = state["passes"]


def test_ties_buffers_extra_state_and_a_scheduler(tmp_path):
    def start(stage, seed, milestone):
        run = build(stage, seed, Counted)
        return run, MultiStepLR(run.optimizer, [milestone], 0.5)

    def train(run, scheduler, steps):
        for step in steps:
            run.train([step])
            scheduler.step()
        return run.model.state_dict()

    theirs, scheduler = start(None, 0, 3)
    train(theirs, scheduler, range(2))
    theirs.model.passes = 2
    dcp.save({**state_of(theirs), "scheduler": scheduler}, checkpoint_id=tmp_path)
    ours, own_scheduler = start(2, 1, 9)
    ours.load(tmp_path, extra={"scheduler": own_scheduler})
    assert own_scheduler.milestones == {3: 1}
    assert_close(train(ours, own_scheduler, range(2, 5)), train(theirs, scheduler, range(2, 5)))


def test_other_forms_of_the_dictionary(tmp_path):
    first, second = (build(None, seed).train(range(2)) for seed in (0, 1))
    one, two = state_of(first), state_of(second)
    forms = {
        "bare": one["model"],
        "named": {"net": one["model"], "opt": one["optimizer"], "rng": torch.get_rng_state()},
        "objects": {"model": first.model, "optimizer": first.optimizer, "ema": second.model},
        "two": {"a": one["model"], "b": two["model"], "x": one["optimizer"], "y": two["optimizer"]},
    }
    for name, form in forms.items():
        dcp.save(form, checkpoint_id=tmp_path / name)

    run, other = build(None, 2), build(None, 3)
    assert load_checkpoint(tmp_path / "bare", model=run.model) == {}
    assert_equal(run.weights(), first.weights())
    run = build(None, 2)
    assert list(run.load(tmp_path / "named")) == ["rng"]
    assert_equal(run.snapshot(), first.snapshot())
    run = build(None, 2)
    run.load(tmp_path / "objects", extra={"ema": other.model})
    assert_equal((run.snapshot(), other.weights()), (first.snapshot(), second.weights()))
    run, other = build(None, 2), build(None, 3)
    load_checkpoint(
        tmp_path / "two",
        model={"a": run.model, "b": other.model},
        optimizer={"x": run.optimizer, "y": other.optimizer},
    )
    assert_equal((run.snapshot(), other.snapshot()), (first.snapshot(), second.snapshot()))
    assert_refused(tmp_path / "two", "it has no '0.weight'. Did you mean", build(2))


def test_what_does_not_fit_or_is_damaged_changes_nothing(tmp_path):
    first_half(None, save_by_recipe, tmp_path / "run")
    assert_refused(tmp_path / "run", "seem to be another class's", build(2, kind=torch.optim.SGD))
    wider = build(2)
    wider.optimizer.param_groups.reverse()
    assert_refused(tmp_path / "run", "in group 0, it has no '0.weight'", wider)
    first_half(None, save_by_recipe, tmp_path / "flat", FLAT)
    assert_refused(tmp_path / "flat", "flatten_optimizer_state_dict=True", build(2))
    assert load_checkpoint(tmp_path / "flat", model=make_model()) == {}

    [file] = (tmp_path / "run").glob("*.distcp")
    weight = build(None).train(range(2)).model[0].weight.detach().numpy().tobytes()
    flip_byte(file, file.read_bytes().index(weight))
    assert_refused(tmp_path / "run", f"{file} was altered", build(2))


def _place(index, key):
    return next(item for item in index.storage_data if item.fqn == key)


def _shift(index, key):
    index.storage_data[_place(index, key)].offset += 1 << 20


INDEX_DAMAGE = {
    "no place": lambda index, key: index.storage_data.pop(_place(index, key)),
    "no entry": lambda index, key: index.state_dict_metadata.pop(key),
    "no path": lambda index, key: index.planner_data.pop(key),
    "no chunk": lambda index, key: index.state_dict_metadata[key].chunks.clear(),
    "past the end": _shift,
    "another dtype": lambda index, key: setattr(
        index.state_dict_metadata[key].properties, "dtype", torch.float16
    ),
}


@pytest.mark.parametrize("key", ["model.4.bias", "optimizer.state.4.weight.exp_avg"])
@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_a_damaged_index_changes_nothing(tmp_path, damage, key):
    first_half(None, save_by_recipe, tmp_path)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    INDEX_DAMAGE[damage](index, key)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    assert_refused(tmp_path, "is damaged", build(2, seed=1))


def test_any_flipped_bit_of_the_index_loads_the_same_or_changes_nothing(tmp_path):
    saved = build(None).train(range(2))
    save_by_recipe(saved, tmp_path)
    data = (tmp_path / ".metadata").read_bytes()
    for position in range(0, len(data), 37):
        (tmp_path / ".metadata").write_bytes(data)
        flip_byte(tmp_path / ".metadata", position)
        run = build(None, seed=1)
        expected = run.snapshot()
        with contextlib.suppress(CheckpointError):
            run.load(tmp_path)
            expected = saved.snapshot()
        assert_equal(run.snapshot(), expected)


@pytest.mark.parametrize("key", ["step", "exp_avg_sq"])
def test_state_that_lacks_an_entry_changes_nothing(tmp_path, key):
    state = state_of(build(None).train(range(2)))
    del state["optimizer"]["state"]["4.weight"][key]
    dcp.save(state, checkpoint_id=tmp_path)
    assert_refused(tmp_path, f"the state of '4.weight' has no '{key}'", build(2, seed=1))


def test_code_in_such_a_folder_is_not_run(tmp_path):
    model, path = nn.Linear(1, 1), tmp_path / "run"
    state = {"model": model, "step": 1, "odd": MakesAFolder(tmp_path / "ran"), "seen": np.ones(1)}
    dcp.save(state, checkpoint_id=path)
    with pytest.warns(UserWarning, match="'(odd|seen)' is left out"):
        assert load_checkpoint(path, model=model) == {"step": 1}
    index = pickle.loads((path / ".metadata").read_bytes())
    index.planner_data = MakesAFolder(tmp_path / "ran")
    (path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(CheckpointError, match="mkdir, which is not allowed"):
        load_checkpoint(path)
    assert not (tmp_path / "ran").exists()


def test_such_a_folder_is_not_saved_over(tmp_path):
    dcp.save({"step": 1}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="another program's checkpoint"):
        save_checkpoint(tmp_path)
    assert load_checkpoint(tmp_path) == {"step": 1}


def test_our_index_cut_down_to_its_pickle_is_not_taken_for_dcps(tmp_path):
    first_half(2, Run.save, tmp_path)
    data = (tmp_path / ".metadata").read_bytes()
    (tmp_path / ".metadata").write_bytes(data[: int(data.split()[-2])])
    assert_refused(tmp_path, "is truncated", build(2))


def test_the_command_reads_such_a_folder(tmp_path, capsys):
    run = build(None).train(range(2))
    save_as_the_tutorial(run, tmp_path / "run")
    assert main(["inspect", str(tmp_path / "run")]) == 0
    assert re.search(
        r"Format +torch.distributed.checkpoint\n(.*\n)*Status +whole", capsys.readouterr().out
    )
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out.pt"), "--optimizer"]) == 0
    assert_equal(torch.load(tmp_path / "out.pt"), dict(run.model.state_dict()))
    exported, own = torch.load(tmp_path / "out.optimizer.pt"), run.optimizer.state_dict()
    assert_equal(exported["state"], own["state"])
    assert exported["param_groups"] == own["param_groups"]
