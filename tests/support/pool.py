"""Long-lived gloo ranks on loopback, so that a multi-rank test costs milliseconds."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
import weakref
from datetime import timedelta
from io import BytesIO
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

from tests.support import simulated_device

GROUP_TIMEOUT = timedelta(seconds=120)
MOST_THREADS = 40
_POOLS = weakref.WeakSet()


def _send(pipe, message):
    # By value: multiprocessing's own pickler would move tensors into shared memory.
    stream = BytesIO()
    torch.save(message, stream)
    pipe.send_bytes(stream.getvalue())


def _receive(pipe):
    return torch.load(BytesIO(pipe.recv_bytes()), weights_only=False)


def _serve(rank, size, store_path, backend, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # NCCL takes two ranks on one card if it believes them to be on two hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if "simccl" in backend:
        simulated_device.install()
    store = dist.FileStore(store_path, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=GROUP_TIMEOUT)
    frozen_modules = 0
    while True:
        try:
            function, args, kwargs = _receive(pipe)
            if len(sys.modules) > frozen_modules + 100:
                if frozen_modules:
                    gc.collect()
                gc.freeze()  # collections then skip what the imports made
                frozen_modules = len(sys.modules)
            with warnings.catch_warnings():
                _send(pipe, (True, function(*args, **kwargs)))
        except EOFError:
            return
        except BaseException:
            _send(pipe, (False, traceback.format_exc()))


def close_crowded_pools():
    """Each gloo group that a test leaves behind has a thread that polls, and slows the rest."""
    for pool in _POOLS:
        ranks = [psutil.Process(process.pid) for process in pool._processes if process.is_alive()]
        if any(rank.num_threads() > MOST_THREADS for rank in ranks):
            pool.close()


class Pool:
    """`run(function, ...)` calls a module-level function on every rank and lists the results.

    A failure or a timeout ends the ranks, since they may be out of step; the next call starts
    new ones.
    """

    def __init__(self, size, backend="gloo"):
        _POOLS.add(self)
        self.size = size
        self._backend = backend
        self._processes = []
        self._pipes = []
        self._folder = None

    def _start(self):
        if "simccl" in self._backend:
            simulated_device.build()
        # Ranks fork from a server that has imported torch, which makes a restart cheap.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
        self._folder = tempfile.TemporaryDirectory()
        store_path = os.path.join(self._folder.name, "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, store_path, self._backend, theirs)
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function, *args, timeout=150, may_die=(), **kwargs):
        """Ranks listed in `may_die` give None if their process ends."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                _send(pipe, (function, args, kwargs))
            results = self._collect(time.monotonic() + timeout, may_die)
        except BaseException:
            self.close()
            raise
        if may_die:
            self.close()
        return results

    def _collect(self, deadline, may_die):
        results = [None] * self.size
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            if not ready:
                raise TimeoutError(f"ranks {sorted(waiting.values())} did not finish in time")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, results[rank] = _receive(pipe)
                except (EOFError, ConnectionError):
                    if rank in may_die:
                        continue
                    raise AssertionError(f"rank {rank} died") from None
                if not succeeded:
                    raise AssertionError(f"rank {rank} failed:\n{results[rank]}")
        return results

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
        if self._folder is not None:
            self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
