"""The `deepspeed` command: what it asks of torchrun, what it refuses, and real ranks."""

import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardwise.adapters.deepspeed.launcher import runner
from tests.support import launch

HOSTS = "# the cluster\nalpha slots=4\n\nbeta  slots=2  # the small one\n"


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs the command as far as torchrun, on a host with 4 GPUs. Returns what torchrun gets."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text(HOSTS)

    def count():
        return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(","))

    def start(line, gpus=count, **env):
        with (
            mock.patch.object(runner, "_torchrun") as torchrun,
            mock.patch.object(torch.cuda, "device_count", gpus),
            mock.patch.dict(os.environ, env, clear=True),
        ):
            runner.main(shlex.split(line))
            options, words = torchrun.call_args.args
            found = dict(option[2:].split("=") for option in options)
            return {**found, "words": words, "visible": os.environ.get("CUDA_VISIBLE_DEVICES")}

    return start


@pytest.mark.parametrize(
    ("flags", "env", "ranks", "visible"),
    [
        ("", {}, 4, None),
        ("--num_gpus=2", {}, 2, None),
        ("--num_gpu 3 --num_nodes 1 --hostfile=none", {}, 3, None),
        ("", {"CUDA_VISIBLE_DEVICES": "2,3"}, 2, "2,3"),
        ("--num_gpus 1", {"CUDA_VISIBLE_DEVICES": "2,3"}, 1, "2,3"),
        ("--include localhost:3,1", {"CUDA_VISIBLE_DEVICES": "0"}, 2, "1,3"),
        ("-i 'localhost:0, 2'", {}, 2, "0,2"),
        ("--exclude localhost:0", {}, 3, "1,2,3"),
        ("-H hosts --num_nodes 1", {}, 4, None),
        ("-H hosts --include beta", {}, 2, "0,1"),
    ],
)
def test_ranks_and_devices_on_one_host(start, flags, env, ranks, visible):
    found = start(f"{flags} train.py", **env)
    assert (found["nproc-per-node"], found["visible"]) == (str(ranks), visible)
    assert (found["nnodes"], found["master-addr"]) == ("1", "127.0.0.1")


@pytest.mark.parametrize(
    ("flags", "ranks"), [("", "1"), ("--num_gpus 3", "3"), ("--include localhost:0,5", "2")]
)
def test_with_no_gpu_the_line_says_how_many_ranks(start, flags, ranks):
    assert start(f"{flags} train.py", gpus=lambda: 0)["nproc-per-node"] == ranks


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a.py --num_gpus 2 -- x", "-u a.py --local_rank=${local_rank} --num_gpus 2 -- x"),
        ("--no_local_rank --module a.b $x", "-u -m a.b $$x"),
        ("--no_python --no_local_rank ./$a -q", "./$a -q"),
    ],
)
def test_the_line_of_a_rank(start, line, words):
    assert [word for word in start(line)["words"] if word != sys.executable] == words.split()


@pytest.mark.parametrize(
    "text", [HOSTS, "\ufeff" + HOSTS.replace("\n", "\r\n").replace(" s", "\ts")]
)
def test_what_needs_ssh_is_refused_with_lines_that_work(start, capsys, text):
    Path("hosts").write_bytes(text.encode())
    with pytest.raises(SystemExit, match="2"):
        start("--hostfile hosts --master_port 1234 train.py --name 'a; b'")
    lines = re.findall(r"on (\w+): shardwise run deepspeed (.*)", capsys.readouterr().err)
    assert [host for host, _ in lines] == ["alpha", "beta"]
    for node, (_, line) in enumerate(lines):
        found = start(line)
        assert found.pop("words")[-2:] == ["--name", "a; b"]
        assert found == {
            **{"nnodes": "2", "node-rank": str(node), "nproc-per-node": "42"[node]},
            **{"master-addr": "alpha", "master-port": "1234", "visible": None},
        }


@pytest.mark.parametrize(
    ("line", "hosts", "message"),
    [
        ("--num_gpus 2", "", "name the script"),
        ("--num_gpus 8 a.py", "", "only 4 are visible"),
        ("--num_nodes 2 a.py", "", "there is no hostfile"),
        ("--num_gpus 2 -i localhost:0 a.py", "", "cannot go with"),
        ("-i localhost:7 a.py", "", "no slot 7"),
        ("-i gamma:0 a.py", "", "no host 'gamma'"),
        ("-i localhost:0-3 a.py", "", "is not a filter"),
        ("-e localhost a.py", "", "no slot is left"),
        ("--autotuning run a.py", "", "--autotuning is not supported"),
        ("--force_multi a.py", "", "on localhost: shardwise run deepspeed"),
        ("-H hosts --no_ssh a.py", HOSTS, "--node_rank from 0 to 1"),
        ("-H hosts a.py", "alpha 4", "line 1: 'alpha 4' is not like"),
        ("-H hosts a.py", "a slots=1\na slots=1", "a is listed twice"),
        ("-H hosts a.py", "a slots=99999999999", "more than the limit"),
        ("-H hosts a.py", "", "lists no host"),
    ],
)
def test_a_line_that_is_refused(start, capsys, line, hosts, message):
    Path("hosts").write_text(hosts)
    with pytest.raises(SystemExit, match="2"):
        start(line)
    assert message in capsys.readouterr().err


def deepspeed(*words, **options):
    """DeepSpeed's own script, which under `shardwise run` calls this `main`."""
    script = Path(options["cwd"]) / "command.py"
    script.write_text(f"from {runner.__name__} import main; main()")
    return launch.forked(script, *words, check=False, **options)


def test_the_status_is_that_of_the_rank_that_failed(tmp_path):
    (tmp_path / "job").write_text('#!/bin/sh\n[ "$1" = --local_rank=0 ] || exit 9')
    (tmp_path / "job").chmod(0o755)
    flags = ["--num_gpus=2", f"--master_port={launch.free_port()}", "--no_python"]
    assert deepspeed(*flags, "./job", cwd=tmp_path).returncode == 9


def test_hosts_with_different_slots_join_without_ssh(tmp_path):
    (tmp_path / "job").write_text('#!/bin/sh\necho "<$RANK of $WORLD_SIZE on $CROSS_RANK $1>"')
    (tmp_path / "job").chmod(0o755)
    (tmp_path / "hosts").write_text("alpha slots=2\nbeta slots=1\n")
    flags = [f"--hostfile={tmp_path}/hosts", "--no_ssh", "--master_addr=127.0.0.1", "--no_python"]
    flags.append(f"--master_port={launch.free_port()}")
    command = [sys.executable, "-m", "shardwise.adapters.deepspeed.launcher", *flags]
    lines = [[*command, f"--node_rank={node}", tmp_path / "job"] for node in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        output = "".join(finished.stdout for finished in threads.map(launch.run, lines))
    assert sorted(re.findall(r"<(\d of .*)>", output)) == [
        "0 of 3 on 0 --local_rank=0",
        "1 of 3 on 0 --local_rank=1",
        "2 of 3 on 1 --local_rank=0",
    ]
