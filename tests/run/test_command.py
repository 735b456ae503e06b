"""`shardwise run` as a command: what reaches the program, what it imports, and what is said."""

import json
import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import launch

SHARDWISE = Path(sys.executable).with_name("shardwise")


def run(*words, **options):
    return launch.run([SHARDWISE, "run", *words], **{"check": False, **options})


def printed(finished):
    assert finished.returncode == 0, finished.stdout
    return json.loads(re.search(r"^[{\[].*", finished.stdout, re.MULTILINE)[0])


def said(finished):
    return re.findall(r"shardwise: (.*)", finished.stdout)


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_the_command_gets_its_arguments_and_gives_its_status(dashes):
    words = [
        "--help",
        "--",
        "--json",
        "",
        "a b",
        "$HOME",
        "*",
        "; true",
        "--version",
        "--local_rank",
    ]
    finished = run(*dashes, "sh", "-c", 'printf "<%s>" "$@"; exit 7', "sh", *words)
    assert finished.returncode == 7
    assert finished.stdout.startswith("".join(f"<{word}>" for word in words))


def test_main_runs_a_command_too():
    line = [sys.executable, "-m", "shardwise.adapters.cli", "run", "sh", "-c", "exit 7"]
    assert launch.run(line, check=False).returncode == 7


def test_the_command_inherits_nothing_of_an_import_of_torch():
    script = "import json, os; print(json.dumps([[*os.sched_getaffinity(0)], sorted(os.environ)]))"
    line, env = ["python", "-c", script], {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    (cores, names), (own_cores, own_names) = map(
        printed, (run(*line, env=env), launch.run(line, env=env))
    )
    assert cores == own_cores
    assert set(names) ^ set(own_names) == {"SHARDWISE_PYTHON", "SHARDWISE_RUN"}


def test_signals_and_streams_are_the_commands_own():
    script = 'trap "echo got it" USR1; echo $$; read a || read a; echo $a; yes | head -1; kill $$'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([SHARDWISE, "run", "sh", "-c", script], text=True, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(signal.SIGUSR1)
        output, errors = process.communicate("typed\n", timeout=120)
    assert sorted(output.splitlines()) == ["got it", "typed", "y"]
    assert "Broken pipe" not in errors
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "name a command"),
        (["--json", "true"], 2, "name a command"),
        (["no-such-command"], 127, "no-such-command: command not found"),
        (["A=1", "python"], 127, "Set variables before"),
        (["README.md"], 126, "Put python or bash before"),
    ],
)
def test_a_command_that_cannot_run(words, status, message):
    finished = run(*words)
    (line,) = said(finished)
    assert (finished.returncode, message in line) == (status, True)


def test_nothing_is_imported_early_or_written_and_the_users_start_up_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'own'")
    folders = {name: tmp_path / name for name in ("TMPDIR", "HOME", "cwd")}
    for folder in folders.values():
        folder.mkdir()
    script = """
import json, os, sys, sitecustomize
names = {name.partition(".")[0] for name in sys.modules}
try:
    os.wait()
except ChildProcessError:
    print(json.dumps([sorted(names), sitecustomize.mark]))
"""
    env = {"PYTHONPATH": str(tmp_path), **{name: str(path) for name, path in folders.items()}}
    names, mark = printed(run("python", "-c", script, env=env, cwd=folders["cwd"]))
    assert not {"torch", "numpy", "shardwise", "deepspeed", "fairscale", "lightning"} & set(names)
    assert mark == "own"
    assert [entry for folder in folders.values() for entry in folder.iterdir()] == []


WHOSE = """
import importlib, importlib.metadata, json, sys
import torch.distributed.optim
early = "shardwise" in sys.modules

def whose(path):
    module, _, name = path.rpartition(".")
    try:
        exec(f"from {module} import {name} as found", scope := {})
    except ImportError as error:
        return str(error)
    return scope["found"].__module__

found = {path: whose(path) for path in sys.argv[1:]}
print(json.dumps([early, found, importlib.metadata.metadata("fairscale")["Summary"]]))
"""
OURS = [
    "deepspeed.initialize",
    "torch.distributed.optim.ZeroRedundancyOptimizer",
    "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer",
    "fairscale.optim.oss.OSS",
    "fairscale.optim.OSS",
    "fairscale.optim.grad_scaler.ShardedGradScaler",
    "fairscale.nn.ShardedDataParallel",
    "fairscale.nn.data_parallel.ShardedDataParallel",
    "fairscale.nn.data_parallel.sharded_ddp.ShardedDataParallel",
]
THEIRS = [
    "fairscale.nn.checkpoint_wrapper",
    "fairscale.optim.AdaScale",
    "fairscale.nn.misc.FlattenParamsWrapper",
]


@pytest.mark.parametrize("has_fairscale", [True, False])
def test_the_classes_are_ours_and_the_rest_of_fairscale_is_not(installed, has_fairscale):
    command = SHARDWISE if has_fairscale else installed / "shardwise"
    line = [command, "run", command.with_name("python"), "-c", WHOSE, *OURS, *THEIRS]
    early, found, summary = printed(launch.run(line, cwd=installed, env={"PYTHONPATH": ""}))
    assert not early
    assert [path for path in OURS if not found[path].startswith("shardwise.adapters.")] == []
    expected = r"^fairscale\." if has_fairscale else "shardwise stands in .* pip install fairscale"
    assert {path: found[path] for path in THEIRS if not re.search(expected, found[path])} == {}
    assert ("shardwise" in summary) != has_fairscale


def test_what_old_frameworks_import_of_an_absent_fairscale_raises_only_if_used(installed):
    script = """
from fairscale.nn import default_auto_wrap_policy, enable_wrap
from fairscale.nn.data_parallel import FullyShardedDataParallel
from fairscale.nn.wrap import auto_wrap
assert not isinstance(1, FullyShardedDataParallel)
FullyShardedDataParallel(None)
"""
    output = run(installed / "python", "-c", script, cwd=installed, env={"PYTHONPATH": ""}).stdout
    assert re.search("ImportError: There is no 'FullySharded.*pip install fairscale", output)


def test_a_deepspeed_config_adjusts_transformers_before_any_model_is_built():
    script = """
import json, sys
from transformers.integrations import HfDeepSpeedConfig
before = "deepspeed" in sys.modules
config = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
print(json.dumps([before, "deepspeed" in sys.modules]))
"""
    assert printed(run("python", "-c", script)) == [False, True]


def test_a_python_without_shardwise_runs_and_says_what_it_lacks(tmp_path):
    venv.create(tmp_path, symlinks=True)
    line = [tmp_path / "bin" / "python", "-c", "print(6 * 7 * 1001); import deepspeed"]
    finished = run(*line, cwd=tmp_path, env={"PYTHONPATH": ""})
    assert "42042" in finished.stdout
    assert "Install shardwise for that Python too" in finished.stdout


START = "import torch, torch.distributed as dist; net = torch.nn.Linear(2, 2)\n"
GROUP = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
FSDP = "from torch.distributed.fsdp import fully_shard; fully_shard(net)"
ONE_RANK = """
from fairscale.optim import OSS
for _ in range(2):
    optimizer = OSS(net.parameters(), lr=1)
    net(torch.ones(2)).sum().backward(), optimizer.step(), optimizer.step()
"""
WEIGHTS = "import shardwise; shardwise.shard_parameters(net, offload_parameters=True)"


@pytest.mark.parametrize(
    ("before", "script", "expected"),
    [
        ([], START, "Nothing was sharded .* no optimizer made a step"),
        (["env", "ACCELERATE_USE_FSDP=true"], "", "Accelerate has an FSDP config.* stage=3"),
        ([], START + GROUP + FSDP, "calls torch's FSDP itself.* stage=3"),
        (["env", "PYTHONPATH=."], "", "Nothing was sharded .* sets PYTHONPATH"),
        ([], START + ONE_RANK, "Nothing was sharded, as the optimizer has one rank"),
        ([], START + WEIGHTS, "sharded a model's weights, and no sharded optimizer made a step"),
    ],
    ids=["plain", "accelerate", "fsdp", "no hook", "one rank", "weights"],
)
def test_a_job_that_shards_nothing_says_why_once(before, script, expected):
    (line,) = said(run(*before, "python", "-c", script, check=True))
    assert re.search(expected, line)


def test_only_the_first_task_of_a_cluster_says_so():
    assert said(run("true", env={"SLURM_PROCID": "3"})) == []
    assert len(said(run("true", env={"SLURM_PROCID": "0"}))) == 1


def test_a_shell_script_finds_the_deepspeed_command():
    finished = run("sh", "-c", "deepspeed --help", env={"PATH": os.defpath}, check=True)
    assert "shardwise's stand-in for DeepSpeed's launcher" in finished.stdout
