"""`shardwise run`. It imports neither torch nor the core."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys

from . import extend_environment, watcher

# As a shell's.
_MISUSED, _NOT_EXECUTABLE, _NOT_FOUND = 2, 126, 127


def become(words: list[str]) -> int:
    """Become the command, so that its signals, streams and exit status need no forwarding.

    It returns only if that fails, with the exit status.
    """
    words = words[1:] if words[:1] == ["--"] else words
    if not words or words[0].startswith("-"):
        return _fail("name a command, as in: shardwise run torchrun train.py", _MISUSED)
    extend_environment()
    if shutil.which(words[0]) is None:
        return _explain_missing(words[0])
    if "SHARDWISE_RUN" not in os.environ:  # else an outer `shardwise run` watches this job too
        os.environ["SHARDWISE_RUN"] = f"{os.getpid()}-{secrets.token_hex(8)}"
        if sys.platform == "linux" and _is_first_task():
            _start_watcher()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would the command
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        return _fail(f"{words[0]}: {error.strerror}", _NOT_EXECUTABLE)


def _fail(message: str, status: int) -> int:
    print(f"shardwise: error: {message}", file=sys.stderr)
    return status


def _explain_missing(name: str) -> int:
    if os.path.isfile(name):
        return _fail(
            f"{name} is not an executable on the PATH. Put python or bash before a script's name.",
            _NOT_EXECUTABLE,
        )
    hint = " Set variables before `shardwise run`." if "=" in name else ""
    return _fail(f"{name}: command not found.{hint}", _NOT_FOUND)


def _is_first_task() -> bool:
    """True in one of the copies of this command that `srun`, `mpirun` or torchrun starts."""
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


def _start_watcher() -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(watcher().address())
        listener.listen(socket.SOMAXCONN)
        line = [sys.executable, "-I", "-S", watcher().__file__, listener.fileno(), os.getpid()]
        subprocess.run(
            list(map(str, line)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            check=True,
        )
