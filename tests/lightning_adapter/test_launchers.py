"""Real launches. Importing Lightning is slow, so each launch serves several tests."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.lightning_adapter.support import Net, fit, state_elements
from tests.support import forks
from tests.support.launch import ROOT, forked, fresh_ranks, run
from tests.support.reference import assert_close

SCRIPTS = Path(__file__).parent / "scripts"


def _under_ddp():
    trainer = fit("ddp", Net)
    return trainer.lightning_module.state_dict(), state_elements(trainer.optimizers)


def assert_is_ddps_with_half_the_state(result, pool):
    (weights, held), (expected, whole) = result, pool.run(_under_ddp)[0]
    assert_close(weights, expected)
    assert 0.3 * whole < held < 0.7 * whole


@pytest.fixture(scope="module")
def from_functions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    forked(SCRIPTS / "forked_and_spawned.py", folder, server=forks.LIGHTNING)
    return torch.load(folder / "results.pt")


@pytest.mark.parametrize("launcher", ["spawn", "fork", "fabric fork"])
def test_spawn_and_fork(from_functions, pool2, launcher):
    assert_is_ddps_with_half_the_state(from_functions[launcher], pool2)


@pytest.fixture(scope="module")
def from_command_line(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command_line")
    strategy = {
        "class_path": "shardwise.adapters.lightning.ShardedStrategy",
        "init_args": {"bucket_cap_mb": 8, "sharded_checkpoint": True, "start_method": "popen"},
    }
    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "default_root_dir": str(folder)}
    config = {
        "trainer": {**trainer, "strategy": strategy, "limit_val_batches": 0},
        "optimizer": {"class_path": "SGD", "init_args": {"lr": 0.1, "momentum": 0.9}},
    }
    (folder / "fit.json").write_text(json.dumps(config))
    command = [sys.executable, SCRIPTS / "command_line.py", "fit", "--config", folder / "fit.json"]
    return folder, run(command, check=False)


def test_lightning_cli_with_the_subprocess_launcher(from_command_line, pool2):
    folder, finished = from_command_line
    assert (folder / "results.pt").exists(), finished.stdout
    assert_is_ddps_with_half_the_state(torch.load(folder / "results.pt"), pool2)
    assert [path.is_dir() for path in folder.rglob("*.ckpt")] == [True]


def test_an_exception_on_the_first_rank_ends_the_others(from_command_line):
    _, finished = from_command_line
    assert finished.returncode != 0
    assert "rank 0 gives up" in finished.stdout
    assert "failed because of another rank" in finished.stdout


@pytest.fixture(scope="module")
def from_torchrun(tmp_path_factory):
    return fresh_ranks(SCRIPTS / "standalone.py", tmp_path_factory.mktemp("torchrun"), check=False)


def test_pytorch_lightning_alone_under_torchrun(from_torchrun):
    assert from_torchrun.stdout.count("matched ddp") == 2, from_torchrun.stdout


def test_an_exception_on_one_rank_ends_the_job_although_a_callback_saves(from_torchrun):
    assert from_torchrun.returncode != 0
    assert "ZeroDivisionError: rank 1 gives up" in from_torchrun.stdout
    assert "Saving a checkpoint after an exception is collective" in from_torchrun.stdout


def test_the_finetuning_example(tmp_path):
    script = ROOT / "examples/lightning_finetune.py"
    flags = "--steps=1", "--context=16"
    output = forked(script, *flags, cwd=tmp_path, server=forks.LIGHTNING).stdout
    before, after = re.search(r"perplexity: (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before)
    assert "2 ranks, stage 2" in output
    assert "it/s" not in output


def test_the_gan_example(tmp_path):
    script = ROOT / "examples/fabric_gan.py"
    output = forked(script, "--steps=100", cwd=tmp_path, server=forks.LIGHTNING)
    before, after = map(float, re.findall(r"(\S+) from a centre", output.stdout))
    assert after < 0.75 * before
