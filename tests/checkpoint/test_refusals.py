"""A checkpoint that is damaged or does not fit is refused before anything is changed."""

import os
import pickle
import re
import shutil
import zlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise._checkpoint import metadata
from tests.checkpoint.runs import Run, assert_equal, data_file, flip_byte, optimizer_for
from tests.support.reference import make_model, this_rank


def save(path):
    Run.build().train(range(2)).save(path, extra={"step": 2})


def assert_refused(path, message, run=None, error=CheckpointError, **options):
    run = run or Run.build(seed=1, lr=0.3).train(range(1))
    before = run.snapshot(), torch.get_rng_state()
    with pytest.raises(error, match=re.escape(message)):
        run.load(path, **options)
    assert_equal((run.snapshot(), torch.get_rng_state()), before)


DAMAGE = {
    "missing": os.unlink,
    "empty": lambda file: os.truncate(file, 0),
    "truncated": lambda file: os.truncate(file, file.stat().st_size - 1),
    "extended": lambda file: file.write_bytes(file.read_bytes() + b"\0"),
    "first byte": lambda file: flip_byte(file, 0),
    "middle byte": lambda file: flip_byte(file, file.stat().st_size // 2),
    "last byte": lambda file: flip_byte(file, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("target", ["data", "metadata"])
def test_a_damaged_file_is_named_on_every_rank(pool2, pool3, tmp_path, target, damage):
    pool2.run(save, tmp_path)
    file = data_file(tmp_path, 1) if target == "data" else tmp_path / ".metadata"
    DAMAGE[damage](file)
    error = FileNotFoundError if (target, damage) == ("metadata", "missing") else CheckpointError
    pool3.run(assert_refused, tmp_path, str(file), error=error)


def test_a_file_from_another_save_is_found(tmp_path):
    for seed in (0, 1):
        Run.build(seed=seed).train(range(1)).save(tmp_path / str(seed))
    shutil.copy(data_file(tmp_path / "1"), data_file(tmp_path / "0"))
    assert_refused(tmp_path / "0", str(data_file(tmp_path / "0")))


def test_where_there_is_no_checkpoint(tmp_path):
    (tmp_path / "model.pt").touch()
    assert_refused(tmp_path / "none", "does not exist", error=FileNotFoundError)
    assert_refused(tmp_path / "model.pt", "a file, not a folder", error=FileNotFoundError)


def run_of(model, params=None, **options):
    return Run(model, optimizer_for(params or model.parameters(), 2, **options))


def with_layer(index, layer):
    model = make_model(1)
    model.add_module(str(index), layer)
    return run_of(model)


def with_groups(*layers):
    model = make_model(1)
    groups = [[param for index in each for param in model[index].parameters()] for each in layers]
    return run_of(model, [{"params": params} for params in groups])


MISFITS = {
    "'4.weight' has shape [3, 5] there and [4, 5] here": lambda: with_layer(4, nn.Linear(5, 4)),
    "it has no '5.weight'": lambda: with_layer(5, nn.Linear(3, 3)),
    "the model has no '4.bias'": lambda: with_layer(4, nn.Linear(5, 3, bias=False)),
    "state of AdamW, not of SGD": lambda: run_of(make_model(1), kind=torch.optim.SGD),
    "groups is 1 there and 2 here": lambda: with_groups([0], [2, 4]),
    "in group 0, the optimizer has no '2.weight'": lambda: with_groups([0, 4]),
}


@pytest.mark.parametrize("message", MISFITS)
def test_the_first_mismatch_is_named(tmp_path, message):
    save(tmp_path)
    assert_refused(tmp_path, message, MISFITS[message]())


def test_mismatches_in_groups_and_in_what_was_saved(tmp_path):
    with_groups([0, 2], [4]).save(tmp_path)
    assert_refused(tmp_path, "in group 0, it has no '4.weight'", with_groups([0, 4], [2]))
    with pytest.raises(CheckpointError, match=r"parameter 0 has shape \[13, 7\] there"):
        load_checkpoint(tmp_path, optimizer=with_groups([2, 0], [4]).optimizer)
    save_checkpoint(tmp_path, model=make_model())
    assert_refused(tmp_path, "the optimizer: it was saved without one")
    save_checkpoint(tmp_path, model={"ema": make_model()})
    assert_refused(tmp_path, "it has no '0.weight'. Did you mean 'ema.0.weight'?")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_the_metadata_is_not_run(tmp_path):
    save(tmp_path)
    manifest = metadata.read(tmp_path)[1]
    sealed = metadata.seal(pickle.dumps(MakesAFolder(tmp_path / "ran")), manifest)
    (tmp_path / ".metadata").write_bytes(sealed)
    assert_refused(tmp_path, "mkdir, which is not allowed")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["extra.step", "model.0.weight"])
def test_code_in_the_data_is_not_run(tmp_path, key):
    save(tmp_path)
    index, manifest = metadata.read(tmp_path)
    torch.save(MakesAFolder(tmp_path / "ran"), tmp_path / "more.distcp")
    data = (tmp_path / "more.distcp").read_bytes()
    [place] = (place for each, place in index.storage_data.items() if each.fqn == key)
    place.relative_path, place.offset, place.length = "more.distcp", 0, len(data)
    manifest["files"]["more.distcp"] = [[0, len(data), zlib.crc32(data)]]
    (tmp_path / ".metadata").write_bytes(metadata.seal(pickle.dumps(index), manifest))
    with pytest.raises(CheckpointError, match=f"Refusing to load '{key}'"):
        Run.build().load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_files_outside_the_folder_are_not_read(tmp_path):
    save(tmp_path)
    index, manifest = metadata.read(tmp_path)
    manifest["files"]["../elsewhere"] = []
    (tmp_path / ".metadata").write_bytes(metadata.seal(pickle.dumps(index), manifest))
    assert_refused(tmp_path, "points outside the checkpoint")


def save_alone(path, caller):
    run = Run.build().train(range(1))
    if this_rank() == caller:
        with pytest.raises(RuntimeError, match=r"every rank must call it.*0\.3 s"):
            run.save(path, timeout=0.3)
    # The other rank is inside a training collective by now.
    run.train(range(1, 3))
    assert not path.exists()
    assert_equal(run.weights(), Run.build().train(range(3)).weights())
    run.save(path)


@pytest.mark.parametrize("caller", [0, 1])
def test_a_save_on_one_rank_fails_in_time_and_training_goes_on(pool2, tmp_path, caller):
    pool2.run(save_alone, tmp_path / "run", caller)


def disagree(path):
    rank = this_rank()
    for message, arguments in {
        "rank 1 has the path": {"path": path / str(rank)},
        r"rank 1 has 'weight' of shape \[2, 1\]": {"model": nn.Linear(1, 1 + rank)},
        "rank 1 has async_save=True": {"async_save": rank == 1},
        r"Cannot save extra\['f'\]": {"extra": {"f": print if rank else 0}},
    }.items():
        with pytest.raises(CheckpointError, match=message):
            save_checkpoint(**{"path": path / "run", **arguments})
    assert list(path.iterdir()) == []
    dist.barrier()
    for name in "01":
        save_checkpoint(path / name)
    with pytest.raises(CheckpointError, match="ranks found different checkpoints"):
        load_checkpoint(path / str(rank))


def test_ranks_that_disagree_all_get_an_error(pool2, tmp_path):
    pool2.run(disagree, tmp_path)
