"""Whatever happens to a save, the path holds the previous checkpoint or the new one, whole."""

import itertools
import os
from pathlib import Path
from unittest import mock

import pytest

from shardwise import CheckpointError, save_checkpoint
from tests.checkpoint.runs import Run, assert_equal
from tests.support import launch
from tests.support.reference import this_rank

SCRIPT = Path(__file__).with_name("kill_saves.py")

# What loads after ever later kills.
PHASES = {
    "2,0,again,sync": ["1", "2"],
    "2,1,again,sync": ["1", "2"],
    "1,0,first,async": ["None", "2"],
}


def test_sigkill_at_every_moment(tmp_path):
    output = launch.forked(SCRIPT, tmp_path, *PHASES).stdout
    for case, phases in PHASES.items():
        loaded = [line.split()[1] for line in output.splitlines() if line.startswith(case)]
        assert [step for step, _ in itertools.groupby(loaded)] == phases, case
        assert len(loaded) > 8


def fill_the_disk(path, victim, ending, async_save):
    real_open = Path.open

    def full(file, mode="r", *args, **kwargs):
        is_hit = this_rank() == victim and mode == "wb" and file.name.endswith(ending)
        return real_open(Path("/dev/full") if is_hit else file, mode, *args, **kwargs)

    run = Run.build().train(range(1))
    run.save(path)
    saved, files = run.snapshot(), sorted(path.rglob("*"))
    run.train(range(1, 2))
    failure = pytest.raises(CheckpointError, match=f"{ending}: No space left on device")
    with mock.patch.object(Path, "open", full), failure:
        run.save(path, async_save=async_save).result()
    run.load(path)
    assert_equal(run.snapshot(), saved)
    assert sorted(path.rglob("*")) == files
    run.save(path)


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize(
    ("victim", "ending"), [(0, ".distcp"), (1, ".distcp"), (1, ".json"), (0, ".metadata")]
)
def test_a_full_disk_is_an_error_on_all_ranks(pool2, tmp_path, victim, ending, async_save):
    pool2.run(fill_the_disk, tmp_path, victim, ending, async_save)


@pytest.mark.parametrize("exists", [False, True])
def test_all_is_on_disk_before_the_commit_and_the_commit_before_the_return(tmp_path, exists):
    path, events = tmp_path / "run", []
    if exists:
        save_checkpoint(path)

    def recorded(name, describe):
        real = getattr(os, name)

        def call(*args):
            events.append(describe(*args))
            return real(*args)

        return mock.patch.object(os, name, call)

    with (
        recorded("fsync", lambda descriptor: os.fstat(descriptor).st_ino),
        recorded("replace" if exists else "rename", lambda *_: "commit"),
    ):
        save_checkpoint(path)
    commit = events.index("commit")
    assert {file.stat().st_ino for file in [path, *path.rglob("*")]} <= set(events[:commit])
    assert (path if exists else tmp_path).stat().st_ino in events[commit:]
