"""`shardwise doctor`. As a script, this file is the job that the tests launch."""

import ctypes
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.adapters.cli import main
from shardwise.adapters.cli._doctor import cluster, training, watchdog
from shardwise.adapters.cli._doctor.findings import by_rank
from shardwise.adapters.cli._doctor.launch import Launch, read_launch
from tests.support import launch

SETTINGS = ["stage 1", "stage 2", "stage 2, offload", "stage 3", "stage 3, offload", "FSDP2"]
FORK = multiprocessing.get_context("fork")
NEW_MOUNTS, NEW_NAME, NEW_USER, NEW_NETWORK = 0x20000, 0x4000000, 0x10000000, 0x40000000


# The faults. Each runs on one rank before the command does.


def none():
    pass


def differences():
    """Another version, one wrong weight at stage 2 with offload, and a NaN at stage 1."""
    cluster.__version__ = "0.0.1"
    build, finish = training._Job.__init__, training._Job.finish

    def remember(job, setting, *arguments):
        job.error = {"stage 2, offload": 1e-4, "stage 1": torch.nan}.get(setting, 0)
        build(job, setting, *arguments)

    def spoil(job):
        weights = finish(job)
        weights[-2][0, 0] += job.error
        return weights

    training._Job.__init__, training._Job.finish = remember, spoil


def stall():
    def stuck_on_a_disk(*_, **__):
        # The clock jumps, so that the limit can be too long for any other check to reach it.
        watchdog.monotonic = lambda: time.monotonic() + 1e6
        threading.Event().wait()

    shardwise.load_checkpoint = stuck_on_a_disk


def error():
    shardwise.ShardedOptimizer.step = mock.Mock(side_effect=MemoryError("planted"))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def death():
    cluster.time_exchange = die


def termination():
    def terminate(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    cluster.time_exchange = terminate


def another_disk():
    assert libc().unshare(NEW_MOUNTS) == 0
    assert libc().mount(b"none", os.getcwd().encode(), b"tmpfs", 0, None) == 0


def no_folder():
    Path.cwd = lambda: Path(os.getcwd(), "gone")


# The job.


def libc():
    return ctypes.CDLL(None)


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def make_hosts():
    """Return two network namespaces, joined by a link that lasts as long as this process."""
    user, group = os.getuid(), os.getgid()
    assert libc().unshare(NEW_USER) == 0
    maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    hosts = []
    for _ in range(2):
        assert libc().unshare(NEW_NETWORK) == 0
        hosts.append(os.open("/proc/self/ns/net", os.O_RDONLY))
    ip(f"link add name link0 type veth peer name link0 netns /proc/{os.getpid()}/fd/{hosts[0]}")
    return hosts


def enter_host(rank, namespace):
    assert libc().setns(namespace, NEW_NETWORK) == libc().unshare(NEW_NAME) == 0
    socket.sethostname(f"host{rank}")
    ip(f"addr add 10.0.0.{1 + rank}/24 dev link0", "link set link0 up", "link set lo up")
    # The kernel marks a link as running up to a second after both of its ends are up.
    while b"state UP" not in subprocess.check_output(["ip", "link", "show", "link0"]):
        time.sleep(0.02)
    os.environ.update(GLOO_SOCKET_IFNAME="link0", MASTER_ADDR="10.0.0.1")


def be_rank(rank, plan, hosts):
    """Run the command, by default as a rank that Open MPI has started."""
    if plan["is_launched"]:
        os.environ.update(
            OMPI_COMM_WORLD_RANK=str(rank),
            OMPI_COMM_WORLD_SIZE="2",
            OMPI_COMM_WORLD_LOCAL_RANK="0" if hosts else str(rank),
            OMPI_COMM_WORLD_LOCAL_SIZE="1" if hosts else "2",
        )
    if hosts:
        enter_host(rank, hosts[rank])
    if rank == plan["faulty"]:
        globals()[plan["fault"]]()
    # The deepspeed launcher puts its flag before the command.
    sys.exit(main([f"--local_rank={rank}", "doctor", "--device=cpu", "--json", *plan["arguments"]]))


def be_job(plan):
    training._SIZES["cpu"] = training._Size(blocks=1, width=32, rows=4)
    # A rank that can answer always does in time, and one that cannot is not waited for long.
    watchdog._ROLL_CALL_SECONDS = 0.5 if plan["fault"] == "death" or len(plan["ranks"]) < 2 else 60
    watchdog._GRACE_SECONDS = 60
    hosts = make_hosts() if plan["has_hosts"] else None
    ranks = [FORK.Process(target=be_rank, args=(rank, plan, hosts)) for rank in plan["ranks"]]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    print("statuses:", json.dumps([rank.exitcode for rank in ranks]))


class Job:
    """Two ranks that run the command in `folder`. No launcher ends one when the other fails."""

    def __init__(self, folder, fault, *arguments, **changes):
        plan = {"ranks": [0, 1], "is_launched": True, "has_hosts": False, "faulty": 1, **changes}
        plan.update(fault=fault.__name__, arguments=["--timeout=200", *map(str, arguments)])
        environment = {"MASTER_PORT": str(launch.free_port())}
        self.output = launch.forked(__file__, json.dumps(plan), cwd=folder, env=environment).stdout
        self.statuses = json.loads(self.output.rpartition("statuses:")[2])
        [report] = re.findall(r"^\{$.*?^\}", self.output, re.MULTILINE | re.DOTALL)
        checks = json.loads(report)["checks"]
        self.details = {row["check"]: row["detail"] for row in checks}
        self.passed = [row["check"] for row in checks if row["result"] == "ok"]
        self.failed = {row["check"]: row["detail"] for row in checks if row["result"] == "FAILED"}
        assert list(folder.iterdir()) == []


# The tests.


def test_it_passes_under_torchrun_with_one_table_that_holds_no_secret(tmp_path):
    secrets = dict.fromkeys(["HF_TOKEN", "NCCL_PASSWORD", "TORCH_KEY"], "hunter2")
    command = Path(sys.executable).with_name("shardwise")
    output = launch.forked_ranks(
        command, "doctor", "--device=cpu", cwd=tmp_path, env={**secrets, "NCCL_ALGO": "Tree"}
    ).stdout
    [table] = re.findall(r"^check +result .*", output, re.MULTILINE | re.DOTALL)
    assert output.count("peak memory") == 1
    for name in ("DDP", *SETTINGS):
        assert re.search(rf"^{name} +ok +[\d.,]+ ms +[\d.]+ MB ", table, re.MULTILINE), table
    for row in (
        "launcher +torchrun, 2 ranks",
        re.escape(f"shardwise {shardwise.__version__}, torch {torch.__version__}"),
        "environment +GLOO_SOCKET_IFNAME=lo, .*NCCL_ALGO=Tree",
        "hosts +1 host: ",
        "network +ok +lo ",
        r"exchange +ok +[\d.]+ ms",
        "checkpoint +ok ",
    ):
        assert re.search(row, table), table
    assert "hunter2" not in output
    assert list(tmp_path.iterdir()) == []


def test_it_passes_across_two_network_namespaces(tmp_path):
    job = Job(tmp_path, none, "--folder", tmp_path, has_hosts=True)
    assert job.statuses == [0, 0], job.output
    assert {"versions", "network", "exchange", *SETTINGS, "checkpoint"} <= set(job.passed)
    assert job.details["launcher"] == "Open MPI, 2 ranks"
    assert job.details["hosts"] == "2 hosts: host0 (10.0.0.1), host1 (10.0.0.2)"
    assert job.details["network"] == "link0 (chosen by: GLOO_SOCKET_IFNAME)"


def test_a_folder_that_one_host_does_not_share_is_named(tmp_path):
    job = Job(tmp_path, another_disk, "--folder", tmp_path, has_hosts=True)
    assert job.statuses == [1, 1]
    assert list(job.failed) == ["checkpoint"]
    assert f"{tmp_path} is not shared: rank 1 cannot write" in job.failed["checkpoint"]
    assert job.output.count("shardwise: error: checkpoint: ") == 2  # in each host's log


def test_differences_on_one_rank_fail_their_checks_and_no_others(tmp_path):
    job = Job(tmp_path, differences)
    assert job.statuses == [1, 1]
    assert list(job.failed) == ["versions", "stage 1", "stage 2, offload"]
    assert f"{shardwise.__version__} on rank 0 / 0.0.1 on rank 1" in job.failed["versions"]
    assert "the weights differ from DDP's by nan on rank 1" in job.failed["stage 1"]
    assert re.match(r"the weights differ .* by \S+e-02 on rank 1", job.failed["stage 2, offload"])
    assert "checkpoint" in job.passed
    assert "shardwise: error: versions: the ranks differ" in job.output


def test_a_stall_ends_all_ranks_with_the_table_so_far(tmp_path):
    job = Job(tmp_path, stall)
    assert job.statuses == [1, 1]
    assert job.failed == {"checkpoint": "stalled for 200 s; ranks 0-1 had not finished it"}
    assert job.details["rank 1"].startswith("in checkpoint: stuck_on_a_disk (test_doctor.py:")
    assert set(SETTINGS) <= set(job.passed)


def test_a_stall_names_the_ranks_that_had_not_reached_the_check():
    answers = [watchdog._Position(rank, 5, "stage 2", where="wait") for rank in (0, 1, 2, 6)]
    answers += [watchdog._Position(3, 4, "stage 1", where="read")]
    answers += [watchdog._Position(4, 5, "stage 2", is_finished=True)]
    rows = watchdog._explain(watchdog._Alarm("stalled"), answers, 7, "")
    assert [(row.check, row.detail) for row in rows] == [
        (
            "stage 2",
            "stalled; rank 5 did not answer (not started, dead, frozen or cut off); "
            "rank 3 had not reached it; ranks 0-2, 6 had not finished it",
        ),
        ("rank 3", "in stage 1: read"),
        ("rank 4", "after stage 2"),
        ("ranks 0-2, 6", "in stage 2: wait"),
    ]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_starts_is_named(tmp_path, rank):
    job = Job(tmp_path, none, "--timeout=0.5", ranks=[rank])
    assert job.statuses == [1]
    assert f"rank {1 - rank} did not answer" in job.failed["start"]
    assert "must start, and reach 127.0.0.1:" in job.failed["start"]


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (error, {"stage 1": "rank 1 raised MemoryError: planted"}),
        (termination, {"exchange": "rank 1 received SIGTERM"}),
    ],
)
def test_what_befalls_one_rank_is_reported(tmp_path, fault, failed):
    job = Job(tmp_path, fault)
    assert job.statuses == [1, 1]
    assert job.failed == failed


@pytest.mark.parametrize("rank", [0, 1])
def test_the_other_rank_reports_a_death(tmp_path, rank):
    job = Job(tmp_path, death, faulty=rank)
    assert (job.statuses[rank], job.statuses[1 - rank]) == (-signal.SIGKILL, 1)
    [cause] = job.failed.values()
    assert f"rank {rank} did not answer" in cause


def test_alone_it_checks_one_rank_and_says_how_to_launch_it(tmp_path):
    job = Job(tmp_path, no_folder, faulty=0, ranks=[0], is_launched=False)
    assert job.statuses == [0], job.output
    assert "--no-python shardwise doctor" in job.details["launcher"]
    assert set(SETTINGS) <= set(job.passed)
    # Only a folder that was asked for must work.
    assert "checkpoint" not in job.passed
    assert "rank 0 cannot write to" in job.details["checkpoint"]


def variables(text):
    return dict(word.split("=") for word in text.split())


SRUN = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[03-06,09],b1"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", Launch()),
        ("SLURM_PROCID=0 SLURM_NTASKS=16", Launch()),  # a batch script
        (SRUN, Launch("srun", 9, 16, 1, "gpu03")),
        (f"{SRUN} SLURM_STEP_NODELIST=b1,gpu[1-2]", Launch("srun", 9, 16, 1, "b1")),
        (f"{SRUN} PMI_RANK=9 PMI_SIZE=16 MASTER_PORT=7", Launch("PMI", 9, 16, 1, "gpu03", 7)),
        (
            f"{SRUN} RANK=0 WORLD_SIZE=128 LOCAL_RANK=0 MASTER_ADDR=a TORCHELASTIC_RUN_ID=x "
            "TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=2",
            Launch("torchrun", 0, 128, 0, "a", key_prefix="shardwise-doctor/2"),
        ),
        (
            "RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=a",
            Launch("RANK and WORLD_SIZE", 0, 2, 0, "a", serves_store=True),
        ),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "
            "MASTER_ADDR=a",
            Launch("Open MPI", 5, 8, 1, "a"),
        ),
        (
            "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            Launch("PMI", 1, 2, 1, "127.0.0.1"),
        ),
    ],
)
def test_launcher_variables(environment, expected):
    assert read_launch(variables(environment)) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", "MASTER_ADDR is not set"),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=128", "MASTER_ADDR is not set"),
        ("RANK=2 WORLD_SIZE=2", "RANK is 2, but WORLD_SIZE is only 2"),
        ("RANK=x WORLD_SIZE=2", "RANK must be a whole number"),
    ],
)
def test_launcher_variables_that_make_no_job(environment, message):
    with pytest.raises(ValueError, match=message):
        read_launch(variables(environment))


@pytest.mark.parametrize(
    ("option", "message"),
    [("--timeout=0", "seconds"), ("--timeout=nan", "seconds"), ("--folder=s3://a/b", "not a URL")],
)
def test_wrong_arguments(cli, option, message):
    cli("doctor", option, error=message, status=2)


def test_a_row_stays_short_on_many_ranks():
    assert by_rank(["a"] * 4095 + ["b"]) == "b on rank 4095 / a on ranks 0-4094"
    assert len(by_rank([str(rank % 512) for rank in range(4096)])) < 500


if __name__ == "__main__":
    be_job(json.loads(sys.argv[1]))
