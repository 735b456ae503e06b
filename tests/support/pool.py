"""Long-lived gloo ranks on loopback, so that a multi-rank test costs milliseconds."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
import weakref
from datetime import timedelta
from io import BytesIO
from multiprocessing.connection import wait

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.support import forks, simulated_device

GROUP_TIMEOUT = timedelta(seconds=120)
MOST_THREADS = 40
MOST_NEW_OBJECTS = 5_000
_POOLS = weakref.WeakSet()


def _send(pipe, message):
    # By value: multiprocessing's own pickler would move tensors into shared memory.
    stream = BytesIO()
    torch.save(message, stream)
    pipe.send_bytes(stream.getvalue())


def _open(message):
    return torch.load(BytesIO(message), weights_only=False)


def _call(message):
    call = _open(message)  # which imports the test's module
    # Each new optimizer searches the heap: hide what imports and caches have added to it.
    if len(gc.get_objects()) > MOST_NEW_OBJECTS:
        del call  # for a hidden model, it would search all that is hidden too
        gc.collect()
        gc.freeze()
        call = _open(message)
    function, args, kwargs = call
    return function(*args, **kwargs)


def _serve(rank, size, store_path, backend, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if "nccl" in backend:  # it takes two ranks on one card if it believes them to be on two hosts
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if "simccl" in backend:
        simulated_device.install()
    store = dist.FileStore(store_path, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=GROUP_TIMEOUT)
    while True:
        try:
            message = pipe.recv_bytes()
            with warnings.catch_warnings():
                _send(pipe, (True, _call(message)))
        except EOFError:
            return
        except BaseException:
            _send(pipe, (False, traceback.format_exc()))


def tidy_after_test():
    """Each gloo group that a test leaves behind has a thread that polls, and slows the rest."""
    for pool in _POOLS:
        if not pool._is_slow_to_start and pool._is_crowded():
            pool.close()


def tidy_after_file():
    """Those threads also poll in ranks that have nothing to do."""
    for pool in _POOLS:
        if pool._is_crowded() or not (pool._has_run or pool._is_slow_to_start):
            pool.close()
        pool._has_run = False


class Pool:
    """`run(function, ...)` calls a module-level function on every rank and lists the results.

    A failure or a timeout ends the ranks, since they may be out of step; the next call starts
    new ones. They fork from `server`, which makes that cheap, so they may also be replaced between
    any two tests. Ranks that must import a framework themselves are `slow_to_start`, and are
    replaced only between files.
    """

    def __init__(self, size, backend="gloo", server=forks.TORCH, slow_to_start=False):
        _POOLS.add(self)
        self.size = size
        self._backend = backend
        self._server = server
        self._is_slow_to_start = slow_to_start
        self._has_run = False
        self._processes = []
        self._pipes = []
        self._folder = None

    def _start(self):
        if "simccl" in self._backend:
            simulated_device.build()
        self._folder = tempfile.TemporaryDirectory()
        store_path = os.path.join(self._folder.name, "store")
        for rank in range(self.size):
            ours, theirs = multiprocessing.Pipe()
            process = self._server.start(_serve, rank, self.size, store_path, self._backend, theirs)
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _is_crowded(self):
        ranks = [psutil.Process(process.pid) for process in self._processes if process.is_alive()]
        return any(rank.num_threads() > MOST_THREADS for rank in ranks)

    def run(self, function, *args, timeout=150, may_die=(), **kwargs):
        """Ranks listed in `may_die` give None if their process ends."""
        self._has_run = True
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
                    succeeded, results[rank] = _open(pipe.recv_bytes())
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


def pool_fixture(size, server, scope):
    """A fixture that takes the place of the session's `pool<size>`, with ranks from `server`."""

    @pytest.fixture(name=f"pool{size}", scope=scope)
    def fixture():
        with Pool(size, server=server) as pool:
            yield pool

    return fixture
