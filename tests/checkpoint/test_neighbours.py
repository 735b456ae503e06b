"""A save shares its folder with other jobs and with the user's files, and the store with torch."""

import contextlib
import itertools
import os
import sys

import pytest
import torch.distributed as dist

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise._checkpoint.folder import Draft
from shardwise._comm.group import Group
from shardwise.integration import locate, open_checkpoint
from tests.checkpoint.runs import Run, assert_equal, optimizer_for
from tests.support.reference import make_model, this_rank

CALLS = {"mkdir", "open", "stat", "scandir", "replace", "rename", "unlink", "rmdir"}


def try_to_save(path, job):
    try:
        save_checkpoint(path, extra={"job": job})
    except CheckpointError as error:
        assert "Another job began to save" in str(error)
        return []
    return [job]


@contextlib.contextmanager
def before_each_local_call(action):
    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CALLS:
            action()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def before_each_write(s3, action):
    def watch(method, path):
        if method in ("PUT", "DELETE"):
            s3.on_request = None
            action()
            s3.on_request = watch

    s3.on_request = watch
    yield
    s3.on_request = None


def interleave(root, watching, has_older, second_dies):
    """A second job makes its whole save, or only begins it, at each moment of the first's."""
    outcomes = set()
    for moment in itertools.count():
        path, count, saved = f"{root}/{moment}/last", itertools.count(), []
        if has_older:
            save_checkpoint(path, extra={"job": "older"})

        def second_job(moment=moment, path=path, count=count, saved=saved):
            if next(count) != moment:
                return
            if second_dies:
                Draft.begin(locate(path))
            else:
                saved += try_to_save(path, "second")

        with watching(second_job):
            first = try_to_save(path, "first")
        if next(count) <= moment:
            return outcomes
        outcomes.add(bool(first))
        assert saved or second_dies
        if first or saved or has_older:
            open_checkpoint(path).verify()
            assert load_checkpoint(path)["job"] in ([*first, *saved] or ["older"])
        assert try_to_save(path, "third")
        assert len(list(locate(path).glob("*"))) == 2
        assert len(list(locate(path).parent.glob("*"))) == 1


@pytest.mark.parametrize("second_dies", [False, True])
@pytest.mark.parametrize("has_older", [False, True])
def test_a_second_job_at_every_moment(tmp_path, has_older, second_dies):
    assert interleave(tmp_path, before_each_local_call, has_older, second_dies) == {False, True}


@pytest.mark.parametrize("second_dies", [False, True])
def test_a_second_job_at_every_moment_in_s3(s3, second_dies):
    outcomes = interleave(s3.url, lambda job: before_each_write(s3, job), True, second_dies)
    assert outcomes == {False, True}


def race(folder, trials):
    alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][this_rank()]
    options, saves = {"model": make_model(), "process_group": alone}, []
    for trial in range(trials):
        path = folder / str(trial // 2)  # a first save, and one over it
        dist.barrier()
        with contextlib.suppress(CheckpointError):
            save_checkpoint(path, extra={"trial": trial}, **options)
            saves.append(trial)
        dist.barrier()
        assert load_checkpoint(path, **options) == {"trial": trial}
    return saves


def test_of_jobs_that_race_one_always_saves(pool3, tmp_path):
    assert set().union(*pool3.run(race, tmp_path, 40)) == set(range(40))


def save_stages(path, stage):
    own = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][this_rank() // 2]
    model = make_model(seed=this_rank() // 2)
    optimizer = optimizer_for(model.parameters(), stage, process_group=own, module=model)
    run = Run(model, optimizer).train(range(1))
    for _ in range(2):
        if this_rank() < 2:
            run.save(path)
        dist.barrier()
        if this_rank() >= 2:
            with pytest.raises(CheckpointError, match="each stage of a pipeline, a path of its"):
                run.save(path)
        dist.barrier()
    with pytest.raises(CheckpointError, match="each stage of a pipeline, a path of its"):
        run.save(path, process_group=dist.group.WORLD)
    path = path if this_rank() < 2 else path.with_name("second")
    if this_rank() >= 2:
        run.save(path)
    expected = run.weights()
    run.train(range(1, 2)).load(path)
    assert_equal(run.weights(), expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_two_stages_of_a_pipeline_cannot_share_a_path(pool4, tmp_path, stage):
    pool4.run(save_stages, tmp_path / "first", stage)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_metadata_file_of_the_users_is_kept(tmp_path, is_remote):
    folder = locate(f"memory://{tmp_path}" if is_remote else tmp_path)
    with (folder / ".metadata").open("wb") as stream:
        stream.write(b"author: me")
    with pytest.raises(CheckpointError, match="not written by shardwise"):
        save_checkpoint(folder)
    assert [file.read_bytes() for file in folder.glob("*")] == [b"author: me"]
    with pytest.raises(CheckpointError, match="it is a file"):
        save_checkpoint(folder / ".metadata")


@pytest.mark.parametrize("length", [0, 400, -1])
def test_a_damaged_index_of_ours_is_saved_over(tmp_path, length):
    save_checkpoint(tmp_path, model=make_model())
    index = tmp_path / ".metadata"
    index.write_bytes(index.read_bytes()[:length])
    save_checkpoint(tmp_path, extra={"step": 2})
    assert load_checkpoint(tmp_path) == {"step": 2}
    assert len(os.listdir(tmp_path)) == 2


def count_keys(path):
    store, counts = Group(dist.group.WORLD).c10d_store, []
    for _ in range(3):
        save_checkpoint(path)
        save_checkpoint(path, async_save=True).result()
        load_checkpoint(path)
        if this_rank() == 0:
            with pytest.raises(RuntimeError, match="every rank must call it"):
                save_checkpoint(path, timeout=0.01)
        dist.barrier()
        counts.append(len(store.list_keys()))
        dist.barrier()
    return counts


def test_saves_leave_no_keys_in_the_store(pool3, tmp_path):
    assert len(set(pool3.run(count_keys, tmp_path)[0])) == 1
