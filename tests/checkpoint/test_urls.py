"""Checkpoints behind fsspec, above all in S3."""

import itertools
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise._utils import timeouts
from shardwise.adapters.cli import main
from shardwise.integration import is_checkpoint, open_checkpoint
from tests.checkpoint.runs import Run, assert_equal
from tests.support import launch
from tests.support.pool import Pool
from tests.support.s3 import connect

WRITES = ("PUT", "POST", "DELETE")


def train_and_save(url, async_save=False):
    run = Run.build().train(range(1))
    run.save(url, extra={"step": 1})
    saving = run.train(range(1, 2)).save(url, extra={"step": 2}, async_save=async_save)
    if async_save:
        saving.result()
    return run.weights()


def save(options, url, async_save):
    connect(options)
    train_and_save(url, async_save)


def resume(options, url):
    connect(options)
    run = Run.build(seed=1)
    assert run.load(url) == {"step": 2}
    return run.train(range(2, 4)).weights()


@pytest.mark.parametrize("async_save", [False, True])
def test_a_run_resumes_from_s3_on_another_number_of_ranks(s3, pool2, pool3, async_save):
    url = f"{s3.url}/runs/last"
    pool2.run(save, s3.options, url, async_save)
    expected = Run.build(None).follow(range(2), 2).follow(range(2, 4), 3).weights()
    torch.testing.assert_close(pool3.run(resume, s3.options, url), [expected] * 3)
    assert [Path(key).name for key in s3.objects()] == [
        ".metadata",
        "rank-0.distcp",
        "rank-1.distcp",
    ]


@pytest.mark.parametrize("form", ["memory://{}/last/", "file://{}/last", "dir://last::file://{}"])
def test_other_file_systems(tmp_path, form):
    url = form.format(tmp_path)
    assert not is_checkpoint(url)
    weights = train_and_save(url)
    run = Run.build(None, seed=1)
    assert run.load(url) == {"step": 2}
    assert_equal(run.weights(), weights)
    files, folder = fsspec.url_to_fs(url)
    assert (len(files.ls(folder)), len(files.find(folder))) == (2, 2)


class LateCopies(MemoryFileSystem):
    """As on Azure, a copy only starts. This one never gets further."""

    protocol = "az"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("az://"))

    def cp_file(self, source, target, **_):
        self.pipe_file(target, b"")


def test_a_commit_does_not_rely_on_a_copy_in_the_store(tmp_path):
    with mock.patch.dict(sys.modules["fsspec.registry"]._registry, az=LateCopies):
        for step in range(2):
            save_checkpoint(f"az://bucket{tmp_path}", extra={"step": step})
            assert load_checkpoint(f"az://bucket{tmp_path}") == {"step": step}


def test_a_name_is_no_pattern(s3):
    for step, name in enumerate(["run1", "run[1]", "run[1]", "run*", "run*", "a b=é"]):
        save_checkpoint(f"{s3.url}/{name}", extra={"step": step})
    steps = [load_checkpoint(f"{s3.url}/{name}")["step"] for name in ("run1", "run[1]", "run*")]
    assert steps == [0, 2, 4]
    assert len(s3.objects()) == 8


@pytest.mark.parametrize("fault", ["lose", "die"])
def test_whichever_write_fails_one_checkpoint_is_whole(s3, fault, monkeypatch):
    """To the store, a job that dies is one whose requests all fail from some point on."""
    url, found = f"{s3.url}/last", []
    save_checkpoint(url, extra={"step": 1})
    for moment in itertools.count():
        writes = []

        def fail(method, path, writes=writes, moment=moment):
            writes += [path] * (method in WRITES)
            if fault == "die":
                return len(writes) > moment and "refuse"
            return method in WRITES and len(writes) == moment + 1 and "lose"

        s3.on_request, has_saved = fail, True
        try:
            save_checkpoint(url, extra={"step": 2})
        except CheckpointError as error:
            has_saved = False
            assert url in str(error)
        s3.on_request = None
        open_checkpoint(url).verify()
        found.append(load_checkpoint(url)["step"])
        assert found[-1] == 2 or not has_saved
        save_checkpoint(url, extra={"step": 3})
        assert load_checkpoint(url) == {"step": 3}, "what is left does not block the next save"
        with monkeypatch.context() as a_day_later:
            a_day_later.setattr(timeouts, "STAGED_SAVE", -1)
            save_checkpoint(url, extra={"step": 1})
        assert len(s3.objects()) == 2
        if len(writes) <= moment:
            break
    assert [step for step, _ in itertools.groupby(found)] == [1, 2]
    assert len(found) > 8


def save_large(options, url, step):
    connect(options)
    model = torch.nn.Linear(2048, 2048)
    torch.nn.init.constant_(model.weight, step)
    try:
        save_checkpoint(url, model=model, extra={"step": step})
    except CheckpointError as error:
        return str(error)


def assert_large_is_of_step(url, step):
    model = torch.nn.Linear(2048, 2048)
    assert load_checkpoint(url, model=model) == {"step": step}
    assert model.weight.unique().tolist() == [step]


def test_an_upload_that_fails_half_way_is_an_error_on_all_ranks(s3, pool2):
    url = f"{s3.url}/last"
    assert pool2.run(save_large, s3.options, url, 1) == [None, None]
    keys = s3.objects()
    s3.on_request = lambda _, path: "rank-1" in path and "partNumber=2" in path and "refuse"
    for error in pool2.run(save_large, s3.options, url, 2):
        assert "rank-1.distcp: The test refused it" in error
    assert s3.objects() == keys
    assert s3.files.list_multipart_uploads(s3.bucket) == []
    assert_large_is_of_step(url, 1)


def test_a_job_that_is_killed_half_way_does_not_block_the_next(s3):
    url = f"{s3.url}/last"
    with Pool(1) as pool:
        [pid] = pool.run(os.getpid)
        pool.run(save_large, s3.options, url, 1)
        s3.on_request = lambda _, path: "partNumber=2" in path and os.kill(pid, signal.SIGKILL)
        pool.run(save_large, s3.options, url, 2, may_die=[0])
    s3.on_request = None
    assert any(key.endswith(".claim") for key in s3.objects())
    assert_large_is_of_step(url, 1)
    save_checkpoint(url)
    assert len(s3.objects()) == 2


def test_a_store_that_fails_is_not_taken_for_an_empty_one(s3):
    url = f"{s3.url}/last"
    with pytest.raises(FileNotFoundError, match=f"no checkpoint at {url}: it does not exist"):
        load_checkpoint(url)
    save_checkpoint(url)
    s3.on_request = lambda *_: "refuse"
    with pytest.raises(CheckpointError, match="cannot be read"):
        load_checkpoint(url)
    with pytest.raises(PermissionError):
        is_checkpoint(url)


def test_damage_is_found(s3):
    Run.build().train(range(1)).save(f"{s3.url}/last")
    key = f"{s3.bucket}/{s3.objects()[-1]}"
    data = bytearray(s3.files.cat_file(key))
    data[len(data) // 2] ^= 1
    s3.files.pipe_file(key, bytes(data))
    with pytest.raises(CheckpointError, match=f"s3://{key} .*was altered"):
        Run.build().load(f"{s3.url}/last")


def test_no_bucket_is_made(s3):
    with pytest.raises(CheckpointError, match="bucket does not exist"):
        save_checkpoint("s3://misspelt/last")
    assert not s3.files.exists("misspelt")


def test_the_command_inspects_and_exports(s3, tmp_path, capsys):
    url = f"{s3.url}/runs/last"
    weights = train_and_save(url)
    assert main(["inspect", url]) == 0
    assert url in capsys.readouterr().out
    assert main(["export", url, str(tmp_path / "model.pt")]) == 0
    assert_equal(list(torch.load(tmp_path / "model.pt").values()), weights)
    to_s3 = ["export", url, f"{s3.url}/out/model.pt", "--optimizer"]
    assert main(to_s3) == 0
    assert s3.objects()[:2] == ["out/model.optimizer.pt", "out/model.pt"]
    with s3.files.open(f"{s3.bucket}/out/model.pt") as stream:
        assert_equal(list(torch.load(stream).values()), weights)
    assert (main(to_s3), main(["inspect", f"{s3.url}/runs"])) == (1, 1)
    errors = capsys.readouterr().err
    assert "Pass --force" in errors and f"Name one, such as {url}." in errors


def test_a_missing_driver_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for call in (save_checkpoint, load_checkpoint):
        with pytest.raises(ImportError, match=r"pip install gcsfs$"):
            call("gs://bucket/run")
    assert main(["inspect", "gs://bucket/run"]) == 1
    assert "pip install gcsfs" in capsys.readouterr().err


@pytest.mark.parametrize("mangle", [Path, os.path.normpath, os.path.abspath])
def test_a_url_that_went_through_path_is_refused(tmp_path, monkeypatch, mangle):
    monkeypatch.chdir(tmp_path)
    for call in (save_checkpoint, load_checkpoint, is_checkpoint):
        with pytest.raises(ValueError, match="Pass a string: 's3://bucket/run'"):
            call(mangle("s3://bucket/run"))
    assert list(tmp_path.iterdir()) == []
    # An earlier release may have saved there.
    (tmp_path / "s3:").mkdir()
    save_checkpoint(tmp_path / "s3:/bucket/run", extra={"step": 1})
    assert load_checkpoint(tmp_path / "s3:/bucket/run") == {"step": 1}


SCRIPT = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from shardwise import save_checkpoint
from shardwise._checkpoint.folder import Draft

def late(*args, write=Draft.write):
    time.sleep(0.3)
    # As a driver does to look up a host's name.
    with ThreadPoolExecutor() as pool:
        pool.submit(write, *args).result()

Draft.write = late
save_checkpoint(sys.argv[1], extra={"step": 1}, async_save=True)
"""


def test_a_script_that_ends_at_once_still_saves(s3):
    launch.run([sys.executable, "-c", SCRIPT, f"{s3.url}/last"], env=s3.env)
    assert load_checkpoint(f"{s3.url}/last") == {"step": 1}
