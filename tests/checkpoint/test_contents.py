"""What can be passed as model, optimizer and extra, and loading only some of it."""

import argparse
import collections
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise.integration import open_checkpoint
from tests.checkpoint.runs import Run, Tagger, assert_equal, data_file, flip_byte
from tests.support.reference import make_model, this_rank


def wrapped_keys(path):
    def nested(seed):
        return nn.ModuleDict({"module": make_model(seed)})

    def compiled_inside(model):
        model["module"] = torch.compile(model["module"], backend="eager")
        return DistributedDataParallel(model)

    wrappers = [
        lambda model: model,
        DistributedDataParallel,
        lambda model: torch.compile(DistributedDataParallel(model), backend="eager"),
        compiled_inside,
    ]
    for wrap, other in zip(wrappers, wrappers[::-1], strict=True):
        save_checkpoint(path, model=wrap(nested(0)))
        assert list(open_checkpoint(path).weights()) == list(nested(0).state_dict())
        target = other(nested(1))
        load_checkpoint(path, model=target)
        assert_equal(list(target.parameters()), list(nested(0).parameters()))


def test_keys_do_not_depend_on_wrappers(pool2, tmp_path):
    pool2.run(wrapped_keys, tmp_path)


def test_named_models_and_optimizers_load_one_at_a_time(tmp_path):
    runs = {"critic": Run.build(2, 1).train(range(2)), "actor": Run.build(None, 2).train(range(3))}
    save_checkpoint(
        tmp_path,
        model={name: run.model for name, run in runs.items()},
        optimizer={name: run.optimizer for name, run in runs.items()},
    )
    for name, stage in (("critic", 2), ("actor", None)):
        run = Run.build(stage, 3)
        load_checkpoint(tmp_path, model={name: run.model}, optimizer={name: run.optimizer})
        assert_equal(run.snapshot(), runs[name].snapshot())
    with pytest.raises(CheckpointError, match=r"it holds \['critic', 'actor'\]"):
        load_checkpoint(tmp_path, optimizer=run.optimizer)


def test_a_list_may_hold_none_and_one_optimizer_needs_no_name(tmp_path):
    first, second = (Run.build(None, seed).train(range(2)) for seed in (1, 2))
    save_checkpoint(tmp_path / "list", optimizer=[first.optimizer, second.optimizer])
    save_checkpoint(tmp_path / "dict", optimizer={"main": second.optimizer})
    for name, shape in (("list", lambda each: [None, each]), ("dict", lambda each: each)):
        run = Run.build(None)
        load_checkpoint(tmp_path / name, optimizer=shape(run.optimizer))
        assert_equal(run.snapshot()[1], second.snapshot()[1])


@pytest.mark.parametrize("named_at_save", [False, True])
def test_without_the_model_parameters_are_matched_by_position(tmp_path, named_at_save):
    saved, run = Run.build(2).train(range(2)), Run.build(2)
    save_checkpoint(
        tmp_path, model=saved.model if named_at_save else None, optimizer=saved.optimizer
    )
    load_checkpoint(tmp_path, optimizer=run.optimizer)
    assert_equal(run.snapshot()[1], saved.snapshot()[1])
    assert_equal(run.weights(), Run.build().weights())


class Proxy(torch.optim.Optimizer):
    """As accelerate wraps an optimizer."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


def through_a_proxy(path, stage):
    saved, run = Run.build(stage).train(range(2)), Run.build(stage, 1)
    save_checkpoint(path, model=saved.model, optimizer=Proxy(saved.optimizer))
    load_checkpoint(path, model=run.model, optimizer=Proxy(run.optimizer))
    assert_equal(run.snapshot(), saved.snapshot())
    run.load(path)


@pytest.mark.parametrize("stage", [2, None])
def test_a_frameworks_proxy_stands_for_its_optimizer(pool2, tmp_path, stage):
    pool2.run(through_a_proxy, tmp_path, stage)


def test_the_loading_optimizer_keeps_its_kernel(tmp_path):
    Run.build(None, fused=True).train(range(1)).save(tmp_path)
    run = Run.build(None, foreach=True)
    run.load(tmp_path)
    assert [run.optimizer.param_groups[0][key] for key in ("fused", "foreach")] == [None, True]


def test_an_optimizer_with_lists_in_its_state(tmp_path):
    def step(run):
        def closure():
            run.optimizer.zero_grad()
            loss = run.loss(run.model, 0, 0)
            loss.backward()
            return loss

        run.optimizer.step(closure)
        return run

    saved, run = (Run.build(None, seed, kind=torch.optim.LBFGS, max_iter=3) for seed in (0, 1))
    step(saved).save(tmp_path)
    run.load(tmp_path)
    assert_equal(step(run).weights(), step(saved).weights())


def test_a_load_that_is_not_strict_takes_what_there_is(tmp_path, caplog):
    saved = nn.ModuleDict({"body": make_model(0), "old_head": nn.Linear(3, 2)})
    save_checkpoint(tmp_path, model=saved)
    model = nn.ModuleDict({"body": make_model(1), "new_head": nn.Linear(3, 4)})
    head = model["new_head"].weight.clone()
    load_checkpoint(tmp_path, model=model, strict=False)
    assert_equal(model["body"].state_dict(), saved["body"].state_dict())
    assert_equal(model["new_head"].weight, head)
    assert "new_head.weight" in caplog.text
    assert "old_head.weight" in caplog.text
    with pytest.raises(CheckpointError, match="nor any other"):
        load_checkpoint(tmp_path, model=make_model(), strict=False)


def test_frozen_parameters_can_be_left_out_and_tied_ones_are_stored_once(tmp_path):
    saved, model = Tagger(0), Tagger(1)
    saved(torch.randn(4, 7))
    save_checkpoint(tmp_path, model=saved, exclude_frozen=True)
    load_checkpoint(tmp_path, model=model)
    frozen = Tagger(1).frozen.state_dict(prefix="frozen.")
    assert_equal(model.state_dict(), {**saved.state_dict(), **frozen})
    assert data_file(tmp_path).read_bytes().count(saved.tied.weight.detach().numpy().tobytes()) == 1


class Particular(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.register_buffer("sparse", torch.eye(3).mul(len(words)).to_sparse())
        self.register_buffer("mask", torch.arange(4) < len(words))
        self.register_buffer("phase", torch.full((2,), len(words) * 1j))
        self.observer = torch.ao.quantization.PerChannelMinMaxObserver()

    def get_extra_state(self):
        return {"words": self.words}

    def set_extra_state(self, state):
        self.words = state["words"]


def test_extra_state_and_unusual_buffers(tmp_path):
    saved, model = Particular(["a", "b"]), Particular([])
    saved.observer(torch.randn(5, 2))
    save_checkpoint(tmp_path, model=saved)
    load_checkpoint(tmp_path, model=model)
    assert model.words == ["a", "b"]
    assert_equal(dict(model.named_buffers()), dict(saved.named_buffers()))


def test_plain_data_comes_back_as_it_went(tmp_path):
    extra = {
        "step": 7,
        "a.b": {1: [None, (2.5, float("inf"))], "é": {b"bytes", 3}},
        "big": 2**100,
        "dtype": torch.bfloat16,
        "args": argparse.Namespace(out=Path("runs/a"), lr=0.1),
        "recent": collections.deque([1, 2], maxlen=5),
        "counts": collections.Counter("aab"),
        "torch": torch.__version__,
    }
    arrays = {"array": np.arange(6.0).reshape(2, 3).T, "tensor": torch.arange(10**6)[:3]}
    save_checkpoint(tmp_path, extra={**extra, **arrays, "loss": np.float32(0.5)})
    loaded = load_checkpoint(tmp_path, extra={"step": 0, "epoch": 1})
    assert_equal({key: loaded.pop(key) for key in arrays}, arrays)
    assert loaded == {**extra, "loss": 0.5, "epoch": 1}
    assert loaded["recent"].maxlen == 5
    assert data_file(tmp_path).stat().st_size < 10**5


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedulers_and_scalers_are_restored_in_place(tmp_path):
    def objects(scale):
        optimizer = Run.build(None).train(range(1)).optimizer
        steps = lr_scheduler.MultiStepLR(optimizer, [2, 5])
        chain = lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer), steps], [1])
        others = [
            lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
            lr_scheduler.LambdaLR(optimizer, lambda step: 1),
        ]
        return {"schedulers": [chain, *others], "scaler": torch.amp.GradScaler("cpu", scale)}

    saved, live = objects(8.0), objects(2.0)
    for scheduler in saved["schedulers"] * 3:
        scheduler.step()
    save_checkpoint(tmp_path, extra=saved)
    loaded = load_checkpoint(tmp_path, extra=live)
    expected = [each.state_dict() for each in saved["schedulers"]]
    assert [each.state_dict() for each in live["schedulers"]] == expected == loaded["schedulers"]
    assert live["scaler"].get_scale() == 8.0
    with pytest.raises(CheckpointError, match=r"has no extra\['ema'\]"):
        load_checkpoint(tmp_path, extra={"ema": live["scaler"]})
    assert "ema" not in load_checkpoint(tmp_path, extra={"ema": live["scaler"]}, strict=False)


def test_what_could_not_be_loaded_is_refused_when_saving(tmp_path):
    with pytest.raises(CheckpointError, match=r"extra\['run'\]\['hooks'\]\[1\].*function"):
        save_checkpoint(tmp_path / "new", extra={"run": {"hooks": [1, lambda: 0]}})
    assert list(tmp_path.iterdir()) == []


def test_extra_alone_reads_no_tensors(tmp_path):
    run = Run.build(None).train(range(1))
    run.save(tmp_path, extra={"step": 1})
    file = data_file(tmp_path)
    flip_byte(file, file.read_bytes().index(run.model[0].bias.detach().numpy().tobytes()))
    assert load_checkpoint(tmp_path) == open_checkpoint(tmp_path).extra() == {"step": 1}


@pytest.mark.parametrize(
    ("with_optimizer", "random_state", "restored"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_when_the_generators_are_restored(tmp_path, with_optimizer, random_state, restored):
    run = Run.build(None)
    run.save(tmp_path)
    expected = torch.rand(3)
    optimizer = run.optimizer if with_optimizer else None
    load_checkpoint(tmp_path, model=run.model, optimizer=optimizer, random_state=random_state)
    assert torch.equal(torch.rand(3), expected) == restored


def save_own_values(path):
    model = Tagger()
    model.norm.running_mean.fill_(this_rank())
    extra = {"position": 10 + this_rank(), **({"last": True} if this_rank() else {})}
    save_checkpoint(path, model=model, extra=extra)


def load_own_values(path):
    model = Tagger(1)
    torch.manual_seed(100 + this_rank())
    extra = load_checkpoint(path, model=model, random_state=True)
    return extra, model.norm.running_mean[0].item(), torch.initial_seed()


def test_each_rank_gets_its_own_values_back_and_other_ranks_get_rank_0s(pool2, pool3, tmp_path):
    pool2.run(save_own_values, tmp_path)
    assert pool2.run(load_own_values, tmp_path) == [
        ({"position": 10}, 0, 0),
        ({"position": 11, "last": True}, 1, 0),
    ]
    expected = [({"position": 10}, 0, 100 + rank) for rank in range(3)]
    assert pool3.run(load_own_values, tmp_path) == expected


def save_own_models(path):
    save_checkpoint(path, model=make_model(this_rank()))
    model = make_model(9)
    load_checkpoint(path, model=model)
    assert_equal(model.state_dict(), make_model(this_rank()).state_dict())


def test_weights_that_differ_between_ranks_are_never_dropped_in_silence(pool2, tmp_path):
    pool2.run(save_own_models, tmp_path)
    model = make_model(9)
    with pytest.raises(CheckpointError, match=r"2 ranks held different values of '0\.weight'"):
        load_checkpoint(tmp_path, model=model)
    load_checkpoint(tmp_path, model=model, strict=False)
    assert_equal(model.state_dict(), make_model(0).state_dict())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": {"weight": torch.ones(1)}}, TypeError, "names to modules"),
        ({"model": [nn.Linear(1, 1)]}, TypeError, "module or a dict"),
        ({"model": nn.LazyLinear(1)}, CheckpointError, "one forward pass"),
        ({"model": nn.Linear(1, 1, device="meta")}, CheckpointError, "meta device"),
        ({"optimizer": {"state": {}}}, TypeError, "must be a torch optimizer"),
        ({"extra": {1: 2}}, TypeError, "keys are strings"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"path": "nosuch://bucket/run"}, ValueError, "not a URL that fsspec can open"),
        ({"path": "notes.txt"}, CheckpointError, "it is a file"),
        ({"path": "notes.txt/inside"}, CheckpointError, "Could not write"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, arguments, error, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("keep")
    with pytest.raises(error, match=message):
        save_checkpoint(**{"path": "run", **arguments})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["keep"]


def test_saving_again_removes_the_old_data_and_nothing_else(tmp_path):
    path = tmp_path / "runs" / "last"
    save_checkpoint(path, extra={"step": 1})
    (path / "config.json").write_text("{}")
    save_checkpoint(path, extra={"step": 2})
    assert load_checkpoint(path) == {"step": 2}
    assert len(list(path.glob("save-*"))) == 1
    assert (path / "config.json").exists()
    assert list(path.parent.iterdir()) == [path]


def foreign_sharded(path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(make_model().parameters(), torch.optim.Adam)
    with pytest.raises(TypeError, match="sharded by another library"):
        save_checkpoint(path, optimizer=optimizer)


def test_another_librarys_sharded_optimizer_is_refused(pool2, tmp_path):
    pool2.run(foreign_sharded, tmp_path)
