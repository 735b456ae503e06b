"""Stage 3, offload and hybrid sharding give what `ddp` gives, and keep the model in pieces."""

import copy
from contextlib import contextmanager
from unittest import mock

import lightning
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from shardwise._checkpoint.reader import Checkpoint
from shardwise.adapters.lightning.unified import FabricShardedStrategy, ShardedStrategy
from shardwise.integration import Controls, is_sharded
from tests.core.test_overlap import slow_link
from tests.lightning_adapter.support import (
    NAMES,
    Net,
    adamw,
    assert_fits_as_ddp,
    fit,
    loader,
    make_fabric,
    make_trainer,
    normalised_model,
    outcome,
    sgd,
    state_elements,
)
from tests.lightning_adapter.test_checkpoints import end_of, saving_to, scheduled
from tests.lightning_adapter.test_fabric import assert_runs_as_ddp, train
from tests.support.reference import assert_close, make_model, this_rank

OFFLOADED = {"shardwise_stage_2_offload": (True, False), "shardwise_stage_3_offload": (True, True)}
files_and_folders = pytest.mark.parametrize("is_folder", [False, True], ids=["file", "folder"])


def is_in_pieces(module):
    return all(is_sharded(param) for param in module.parameters() if param.dim() > 1)


class Late(Net):
    """Builds its layers in `configure_model`."""

    def __init__(self, configure=adamw, build=make_model):
        super().__init__(configure, lambda _: None)
        self._build = build

    def configure_model(self):
        if self.net is None:
            self.net = self._build(this_rank())
            self.was_born_in_pieces = is_in_pieces(self)


def _configure_model(name, precision):
    options = {"precision": precision, "enable_model_summary": True}
    trainer = assert_fits_as_ddp(name, Late, lambda: options)
    module, host = trainer.lightning_module, trainer.optimizers[0].memory_report().host
    assert module.was_born_in_pieces == is_in_pieces(module) == ("stage_3" in name)
    assert (host.state > 0, host.parameters > 0) == OFFLOADED.get(name, (False, False))
    assert (host.gradients > 0) == (name in OFFLOADED)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("name", [NAMES[3], *OFFLOADED])
def test_configure_model_builds_in_pieces_and_teardown_leaves_them(pool2, name, precision):
    pool2.run(_configure_model, name, precision)


def _init_module(name, precision):
    def script(fabric):
        with fabric.init_module():
            model = make_model(this_rank())
        assert is_in_pieces(model) == (getattr(fabric.strategy, "stage", None) == 3)
        model, optimizer = fabric.setup(model, adamw(model))
        return train(fabric, model, optimizer, range(3)), [optimizer]

    assert_runs_as_ddp(name, script, lambda: {"precision": precision})


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("name", [NAMES[3], *OFFLOADED])
def test_init_module_builds_in_pieces(pool2, name, precision):
    pool2.run(_init_module, name, precision)


def _keywords():
    options = {"stage": 3, "offload_gradients": True, "reshard_after_forward": False}

    def script(fabric):
        with fabric.init_module():
            model = make_model(this_rank())
        model, optimizer = fabric.setup(model, adamw(model))
        optimizers.append(optimizer.optimizer)
        return train(fabric, model, optimizer, range(3), max_norm=0.5), [optimizer]

    optimizers = []
    assert_runs_as_ddp(FabricShardedStrategy(**options), script)
    trainer = assert_fits_as_ddp(
        ShardedStrategy(**options), Late, lambda: {"accumulate_grad_batches": 2}
    )
    for optimizer in (optimizers[-1], trainer.optimizers[0]):
        assert not Controls(optimizer).options.reshard_after_forward
        assert optimizer.memory_report().host.gradients > 0


def test_offloaded_gradients_and_kept_blocks_as_keywords(pool2):
    pool2.run(_keywords)


def _other_contexts():
    for stage in (2, 3):
        with make_fabric(NAMES[stage]).sharded_model():
            assert is_in_pieces(make_model()) == (stage == 3)
        trainer = make_trainer(NAMES[stage])
        warn = mock.patch.object(lightning.pytorch.trainer.trainer, "rank_zero_warn")
        with warn as warned, trainer.init_module():
            assert not is_in_pieces(make_model())
        assert warned.called == (stage == 3)


def test_sharded_model_shards_and_the_trainers_init_module_warns_at_stage_3_only(pool2):
    pool2.run(_other_contexts)


def _without_an_optimizer(name, module_class):
    def run(strategy):
        trainer, module = make_trainer(strategy), module_class(build=normalised_model)
        results = [trainer.test(module, loader(), verbose=False), trainer.predict(module, loader())]
        assert is_in_pieces(module) == (strategy != "ddp")
        trainer.fit(module)
        return results, trainer.validate(module, loader(), verbose=False), outcome(trainer)

    assert_close(run(name), run("ddp"))


@pytest.mark.parametrize("module_class", [Net, Late])
@pytest.mark.parametrize("name", [NAMES[3], "shardwise_stage_3_offload"])
def test_evaluation_before_and_after_a_fit(pool2, name, module_class):
    pool2.run(_without_an_optimizer, name, module_class)


def _teacher_and_students():
    def script(fabric):
        teacher = fabric.setup(make_model(7 + this_rank())).requires_grad_(False)
        first, second = (fabric.setup_module(make_model(seed + this_rank())) for seed in (0, 2))
        optimizer = fabric.setup_optimizers(sgd(nn.ModuleList([first, second])))
        assert is_in_pieces(teacher) == hasattr(fabric.strategy, "stage")
        for rows in loader(3, seed=this_rank()):
            optimizer.zero_grad()
            fabric.backward((first(rows) * second(rows) - teacher(rows)).square().mean())
            optimizer.step()
        return [first.state_dict(), second.state_dict()], [optimizer]

    assert_runs_as_ddp(3, script)


def test_a_frozen_model_and_one_optimizer_over_two_others(pool2):
    pool2.run(_teacher_and_students)


def _optimizer_first():
    fabric, model = make_fabric(NAMES[3]), make_model()
    _optimizer = fabric.setup_optimizers(sgd(model))
    with pytest.raises(RuntimeError, match="setup_module before setup_optimizers"):
        fabric.setup(model)
    with fabric.init_module():
        model = make_model()
    with pytest.raises(RuntimeError, match="setup_module before setup_optimizers"):
        fabric.setup_optimizers(sgd(model))


def test_an_optimizer_before_its_model_names_the_order(pool2):
    pool2.run(_optimizer_first)


def _loose_parameter():
    def script(fabric):
        model, scale = make_model(this_rank()), nn.Parameter(torch.ones(3))
        model, first = fabric.setup(model, sgd(model))
        second = fabric.setup_optimizers(torch.optim.Adam([scale], 0.1))
        for rows in loader(3):  # the same on all ranks, since DDP does not average `scale`
            fabric.backward((model(rows) * scale - 1).square().mean())
            for optimizer in (first, second):
                optimizer.step()
                optimizer.zero_grad()
        return [model.state_dict(), scale], [first, second]

    assert_runs_as_ddp("shardwise_stage_3_offload", script)


def test_an_optimizer_of_a_parameter_outside_any_model(pool2):
    pool2.run(_loose_parameter)


def _hybrid(stage, is_mesh):
    options = {"stage": stage, "shard_group_size": 2}
    if is_mesh:
        options = {"stage": stage, "process_group": init_device_mesh("cpu", (2, 2))}

    def with_fabric(strategy):
        fabric, model = make_fabric(strategy), make_model(this_rank())
        return train(fabric, *fabric.setup(model, sgd(model)), range(3))

    assert_close(with_fabric(FabricShardedStrategy(**options)), with_fabric("ddp"))
    ours, theirs = (fit(each, lambda: Late(sgd)) for each in (ShardedStrategy(**options), "ddp"))
    assert_close(outcome(ours), outcome(theirs))
    return state_elements(ours.optimizers) / state_elements(theirs.optimizers)


@pytest.mark.parametrize(("stage", "is_mesh"), [(1, True), (2, False), (3, False), (3, True)])
def test_hybrid_sharding(pool4, stage, is_mesh):
    shares = pool4.run(_hybrid, stage, is_mesh)
    assert shares[:2] == shares[2:] and sum(shares) == pytest.approx(2)


@contextmanager
def whole_matrices():
    """Lists the matrices that this rank gets whole from a state dict, a folder or a file."""
    found = []

    def watching(owner, name, entries_of):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            result = original(*args, **kwargs)
            tensors = filter(torch.is_tensor, entries_of(result, kwargs))
            found.extend(each for each in tensors if each.dim() > 1 and not is_sharded(each))
            return result

        return mock.patch.object(owner, name, watched)

    def unmapped(saved, kwargs):
        is_copied = isinstance(saved, dict) and not kwargs.get("mmap")
        return saved.get("state_dict", {}).values() if is_copied else ()

    with (
        watching(nn.Module, "state_dict", lambda entries, _: entries.values()),
        watching(Checkpoint, "read", lambda value, _: [value]),
        watching(torch, "load", unmapped),
    ):
        yield found


def _trainer_checkpoints(is_folder, folder):
    def trainer(**options):
        return make_trainer(ShardedStrategy(stage=3, sharded_checkpoint=is_folder), **options)

    unbroken, resumed = trainer(**saving_to(folder)), trainer()
    with whole_matrices() as saving:
        unbroken.fit(Late(scheduled))
    with whole_matrices() as loading:
        resumed.fit(Late(scheduled), ckpt_path=folder / "epoch=0.ckpt")
        tested = trainer().test(Late(), loader(), folder / "epoch=1.ckpt", verbose=False)
    assert (bool(saving), loading) == (this_rank() == 0 and not is_folder, [])
    torch.testing.assert_close(end_of(resumed), end_of(unbroken), rtol=0, atol=0)
    assert tested == trainer().test(unbroken.lightning_module, loader(), verbose=False)


@files_and_folders
def test_a_trainers_checkpoint_makes_the_model_whole_only_on_a_files_writer(
    pool2, tmp_path, is_folder
):
    pool2.run(_trainer_checkpoints, is_folder, tmp_path)


def _fabric_checkpoints(is_folder, path):
    def start(seed):
        fabric = make_fabric(FabricShardedStrategy(stage=3, sharded_checkpoint=is_folder))
        with fabric.init_module(empty_init=seed > 0):
            model, other = make_model(seed), make_model(seed + 1)
        model, optimizer = fabric.setup(model, adamw(model))
        state = {"state_dict": model, "optimizer": optimizer, "other": fabric.setup(other)}
        return fabric, {**state, "seen": torch.full([3], seed)}

    def carry_on(fabric, state):
        trained = train(fabric, state["state_dict"], state["optimizer"], range(2))
        return trained, state["other"].state_dict(), state["seen"].clone()

    fabric, state = start(0)
    carry_on(fabric, state)
    with whole_matrices() as saving:
        fabric.save(path, state)
    expected = carry_on(fabric, state)
    fabric, state = start(5)
    with whole_matrices() as loading:
        assert fabric.load(path, state) == {}
    assert (bool(saving), loading) == (this_rank() == 0 and not is_folder, [])
    if not is_folder:  # nothing that was loaded may still lie in the file
        if this_rank() == 0:
            path.write_bytes(bytes(range(1, 256)) * path.stat().st_size)
        fabric.barrier()
    torch.testing.assert_close(carry_on(fabric, state), expected, rtol=0, atol=0)


@files_and_folders
def test_fabrics_checkpoint_makes_the_model_whole_only_on_a_files_writer(
    pool2, tmp_path, is_folder
):
    pool2.run(_fabric_checkpoints, is_folder, tmp_path / "run.ckpt")


def _load_raw(path):
    fabric = make_fabric(NAMES[3])
    model = fabric.setup(make_model(1))
    fabric.load_raw(path, model)
    return model.state_dict()


def test_load_raw(pool2, tmp_path):
    torch.save(make_model().state_dict(), tmp_path / "raw.pt")
    assert_close(pool2.run(_load_raw, tmp_path / "raw.pt"), [make_model().state_dict()] * 2)


class Filtering(Late):
    strict_loading = False

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if ".0." not in key}


class Choosing(Late):
    def load_state_dict(self, entries, strict):
        kept = {key: value for key, value in entries.items() if ".0." not in key}
        return super().load_state_dict(kept, strict=False)


class Editing(Late):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.0.weight"] = checkpoint["state_dict"]["net.0.weight"] / 2

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.4.weight"].mul_(3)
        if this_rank() == 1:
            assert checkpoint["state_dict"]["net.2.weight"].norm() > 0


class Compiled(Late):
    def configure_model(self):
        super().configure_model()
        self.net[2] = torch.compile(self.net[2], backend="eager")


def _unusual_module(module_class, is_folder, folder):
    def run(strategy, folder):
        first = make_trainer(copy.deepcopy(strategy), max_epochs=1, **saving_to(folder))
        first.fit(module_class())
        resumed = make_trainer(strategy)
        resumed.fit(module_class(), ckpt_path=folder / "epoch=0.ckpt")
        return end_of(resumed)

    strategy = ShardedStrategy(stage=3, sharded_checkpoint=is_folder)
    assert_close(run(strategy, folder / "ours"), run("ddp", folder / "ddp"))


@files_and_folders
@pytest.mark.parametrize("module_class", [Filtering, Choosing, Editing, Compiled])
def test_modules_that_shape_their_checkpoints(pool2, tmp_path, module_class, is_folder):
    pool2.run(_unusual_module, module_class, is_folder, tmp_path)


def _after_fit():
    ours, theirs = (fit(name, Late).lightning_module for name in (NAMES[3], "ddp"))
    rows = loader().dataset
    if this_rank() == 1:
        assert_close(ours(rows), theirs(rows))
    torch.distributed.barrier()
    ours, theirs = (fit("ddp", lambda each=each: copy.deepcopy(each)) for each in (ours, theirs))
    assert_close(outcome(ours), outcome(theirs))


def test_after_fit_one_rank_can_run_the_model_and_a_copy_is_ordinary(pool2):
    pool2.run(_after_fit)


class Bare(Net):
    """Its last weight is in no block, and so is in use while `training_step` steps."""

    def __init__(self):
        super().__init__(adamw)
        self.automatic_optimization, self.last = False, nn.Parameter(torch.randn(3, 3))

    def training_step(self, rows, index):
        for half in rows.chunk(2):
            self.optimizers().zero_grad()
            self.manual_backward((self(half) @ self.last - 1).square().mean())
            self.optimizers().step()


def _bare():
    assert_fits_as_ddp(3, Bare)


def test_two_steps_inside_one_training_step(pool2):
    pool2.run(_bare)


def _own_parameter():
    module = Net()
    module._ddp_params_and_buffers_to_ignore = ["net.0.bias"]
    module.net[0].bias.data.fill_(this_rank())
    make_trainer(NAMES[3]).test(module, loader())
    assert module.net[0].bias.unique().tolist() == [this_rank()]


def test_a_parameter_of_each_ranks_own_stays_so(pool2):
    pool2.run(_own_parameter)


def _overlapped(stage):
    options = {"stage": stage, "overlap_gather": True, "bucket_cap_mb": 2e-4}

    def with_fabric(strategy):
        fabric, model = make_fabric(strategy), make_model(this_rank())
        return train(fabric, *fabric.setup(model, sgd(model)), range(3))

    with slow_link() as gathers:
        assert_close(with_fabric(FabricShardedStrategy(**options)), with_fabric("ddp"))
    assert gathers
    with slow_link() as gathers:
        ours, theirs = (fit(x, lambda: Late(sgd)) for x in (ShardedStrategy(**options), "ddp"))
    assert_close(outcome(ours), outcome(theirs))
    assert gathers
    with pytest.raises(RuntimeError, match="set up before its optimizer"):
        make_fabric(FabricShardedStrategy(**options)).setup_optimizers(sgd(make_model()))


@pytest.mark.parametrize("stage", [1, 2])
def test_overlap_gather_finds_the_model(pool2, stage):
    pool2.run(_overlapped, stage)
