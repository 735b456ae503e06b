"""Launches of a script, bounded in time and kept on loopback.

`run` and `torchrun` start new interpreters, each of which takes seconds to import torch. The others
fork what they can. A forked process has imported things already and runs no `atexit` handler, so
it will not do for a test of what a script imports or of how it ends.
"""

import contextlib
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from multiprocessing import connection
from pathlib import Path

from tests.support import forks

ROOT = Path(__file__).resolve().parents[2]
# On PYTHONPATH, it makes a new interpreter's imports faster.
SITE = Path(__file__).with_name("site")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _environment(env):
    return {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{SITE}",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        **(env or {}),
    }


def _end_session(leader, wait):
    # torchrun ends its ranks on SIGTERM; they are in sessions of their own.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            wait(10)
        os.killpg(leader, signal.SIGKILL)


def run(command, *, timeout=240, env=None, cwd=ROOT, check=True):
    """Run a command and return the finished process, its output and errors in `stdout`."""
    process = subprocess.Popen(
        [str(word) for word in command],
        env=_environment(env),
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        if process.poll() is None:
            _end_session(process.pid, process.wait)
    assert not check or process.returncode == 0, output
    return subprocess.CompletedProcess(command, process.returncode, output)


def _be_script(words, environment, cwd, output):
    os.setsid()
    for stream in sys.stdout, sys.stderr:
        os.dup2(output.fileno(), stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = words
    sys.path[:0] = [str(Path(words[0]).parent), *environment["PYTHONPATH"].split(os.pathsep)]
    multiprocessing.set_start_method(None, force=True)
    runpy.run_path(words[0], run_name="__main__")


def forked(*words, server=forks.TORCH, timeout=240, env=None, cwd=ROOT, check=True):
    """As `run` of a Python script and its arguments, in a process that forks from `server`."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with theirs:
        process = server.start(_be_script, list(map(str, words)), _environment(env), cwd, theirs)
    deadline, output = time.monotonic() + timeout, b""

    def wait_for(event):
        left = deadline - time.monotonic()
        if left <= 0 or not connection.wait([event], left):
            raise TimeoutError(f"{words} did not finish in time:\n{output.decode()}")
        return True

    try:
        while wait_for(ours) and (more := os.read(ours.fileno(), 1 << 16)):
            output += more
        wait_for(process.sentinel)
    except BaseException:
        _end_session(process.pid, process.join)
        process.kill()  # it may have no session yet
        raise
    finally:
        process.join()
        ours.close()
    assert not check or process.exitcode == 0, output.decode()
    return subprocess.CompletedProcess(words, process.exitcode, output.decode())


def _torchrun_flags(ranks):
    return [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def torchrun(*arguments, ranks=2, python=sys.executable, **options):
    """`arguments` are any further torchrun flags, then the script and its own."""
    launcher = [python, "-m", "torch.distributed.run"]
    return run([*launcher, *_torchrun_flags(ranks), *arguments], **options)


def fresh_ranks(*arguments, ranks=2, **options):
    """As `torchrun`. Only torchrun itself is forked: each rank is a new interpreter."""
    launcher = Path(sys.executable).with_name("torchrun")
    return forked(launcher, *_torchrun_flags(ranks), *arguments, **options)


def forked_ranks(script, *arguments, **options):
    """As `torchrun`, which is forked and forks its ranks in turn."""
    return fresh_ranks("--start-method=fork", "--run-path", script, *arguments, **options)
