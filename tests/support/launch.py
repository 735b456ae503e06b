"""Real launches of a script, bounded in time and kept on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(command, *, timeout=240, env=None, cwd=ROOT, check=True):
    """Run a command and return the finished process, its output and errors in `stdout`."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        **(env or {}),
    }
    process = subprocess.Popen(
        [str(word) for word in command],
        env=environment,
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
            # torchrun ends its ranks on SIGTERM; they are in sessions of their own.
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert not check or process.returncode == 0, output
    return subprocess.CompletedProcess(command, process.returncode, output)


def torchrun(*arguments, ranks=2, python=sys.executable, **options):
    """`arguments` are any further torchrun flags, then the script and its own."""
    launcher = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run([*launcher, *address, *arguments], **options)
