"""Runs a function on several ranks, which fork from one server that has the stub preloaded."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import connection, forkserver
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.null_gpu import build
from tests.support.null_gpu import rank as this_rank
from tests.support.null_gpu.report import Report, read_logs

_DEVICES = 8
_CONTEXT = multiprocessing.get_context("forkserver")
_SERVER = forkserver.ForkServer()
# Nothing here may start CUDA, which no forked process could then use. Every optimizer imports
# torch._dynamo, and every test's module pytest.
_IMPORTS = ["torch", "torch._dynamo", "pytest", "shardwise", __name__]


class JobError(AssertionError):
    """A rank raised or died, or the job did not end in time. `report` has what it did till then."""

    def __init__(self, message, report):
        super().__init__("\n".join([message, *report.blocked_hosts()]))
        self.report = report


class Loopback:
    """The network of a job whose hosts differ only in NCCL_HOSTID, as NCCL would see them."""

    def __init__(self, hosts=1):
        self.hosts = hosts

    @contextlib.contextmanager
    def opened(self):
        """Gives what each rank needs to `enter`. The store lives here, as in torchrun's agent."""
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1",
            port,
            None,
            True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        yield store.port

    def enter(self, host, port):
        """Called in a rank, before it has threads. Returns its environment variables."""
        return {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_HOSTID": f"host-{host}",
        }


@dataclass
class _Job:
    function: object
    args: tuple
    kwargs: dict
    ranks: int
    network: object
    opened: object
    folder: Path
    races: bool
    locations: bool
    timeout: float


def preload(*modules):
    """Has the server import these, so that no rank must. Call it before the first `run`."""
    _IMPORTS.extend(modules)


def run(function, *args, ranks=2, hosts=1, races=False, locations=True, timeout=120, **kwargs):
    """Calls a module-level function on new ranks, and returns the job's `Report`.

    Each rank has an NCCL process group and a current device. It should return no tensors.

    `hosts` is their number, or `Namespaces`; consecutive ranks share one. `races` looks for races,
    which slows each operator, and keeps every event pending until the host has waited for it.
    `locations` adds Python frames to the report: turn it off to time the host.
    """
    __tracebackhide__ = True
    network = Loopback(hosts) if isinstance(hosts, int) else hosts
    if ranks % network.hosts:
        raise ValueError(f"{ranks} ranks do not divide among {network.hosts} hosts.")
    with tempfile.TemporaryDirectory() as scratch, network.opened() as opened:
        folder, processes, pipes = Path(scratch), [], []
        job = _Job(
            function, args, kwargs, ranks, network, opened, folder, races, locations, timeout
        )
        try:
            for rank in range(ranks):
                ours, theirs = multiprocessing.Pipe(duplex=False)
                pipes.append(ours)
                with theirs:
                    processes.append(_fork(_be_rank, job, rank, theirs))
            outcomes, failure = _collect(pipes, timeout)
            if failure is None and len(outcomes) < ranks:
                stacks = _stacks(folder, processes, set(range(ranks)) - outcomes.keys())
                failure = f"The job did not end in {timeout} s.\n{stacks}"
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            for pipe in pipes:
                pipe.close()
        logs = read_logs(folder, ranks)
    if failure:
        raise JobError(failure, Report(logs))
    return Report(logs, *zip(*(outcomes[rank] for rank in range(ranks)), strict=True))


def _fork(target, *args):
    _SERVER.set_forkserver_preload(_IMPORTS)
    process = _CONTEXT.Process(target=target, args=args)
    path = os.pathsep.join(filter(None, [str(build.ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"LD_PRELOAD": str(build.library()), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    with (
        mock.patch.dict(os.environ, environment),  # for the server, which starts on first use
        # multiprocessing has no way to choose among servers.
        mock.patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process),
    ):
        process.start()
    return process


def _collect(pipes, timeout):
    """Each rank's result and peak, as far as they come in time; and the first failure, if any."""
    deadline = time.monotonic() + timeout
    outcomes, waiting = {}, {pipe: rank for rank, pipe in enumerate(pipes)}
    while waiting and (ready := connection.wait(waiting, deadline - time.monotonic())):
        rank = waiting.pop(ready[0])
        try:
            error, *outcomes[rank] = ready[0].recv()
        except EOFError:
            return outcomes, f"Rank {rank} died."
        if error:
            return outcomes, f"Rank {rank} failed:\n{error}"
    return outcomes, None


def _stacks(folder, processes, ranks):
    """Where these ranks' threads are."""
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(processes[rank].pid, signal.SIGUSR1)
    for rank in ranks:
        processes[rank].join(10)
    return "\n".join(f"Rank {rank}:\n{_text(folder / f'stacks-{rank}')}" for rank in sorted(ranks))


def _text(path):
    return path.read_text() if path.exists() else ""


def _be_rank(job, rank, pipe):
    gc.freeze()  # a collection would search all that the server imported, and copy its pages
    signal.alarm(int(2 * job.timeout) + 60)  # ends this rank if the launcher has been killed
    with open(job.folder / f"stacks-{rank}", "w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks, chain=True)  # which then ends the rank
        try:
            result = _run_job(job, rank)
            pipe.send((None, result, torch.cuda.max_memory_allocated()))
        except BaseException:
            pipe.send((traceback.format_exc(), None, None))
        # Slower ranks may still read from this one, and should not see it die.
        while True:
            signal.pause()


def _run_job(job, rank):
    per_host = job.ranks // job.network.hosts
    host, local_rank = divmod(rank, per_host)
    for name in [name for name in os.environ if name.startswith(("GLOO_", "NCCL_", "LD_PRELOAD"))]:
        del os.environ[name]
    os.environ.update(
        job.network.enter(host, job.opened),
        RANK=str(rank),
        WORLD_SIZE=str(job.ranks),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(per_host),
    )
    watching = this_rank.start(
        job.folder, rank, job.ranks, races=job.races, locations=job.locations
    )
    torch.cuda.set_device(local_rank % _DEVICES)
    # Longer than the launcher's, so that a job which hangs shows its stacks.
    dist.init_process_group("nccl", timeout=timedelta(seconds=job.timeout + 30))
    dist.all_reduce(torch.ones(1, device="cuda"))  # so the script's communicator is number 0
    with watching:
        result = job.function(*job.args, **job.kwargs)
    this_rank.begin_step("end")
    return result
