"""The process that says when a job has ended with nothing sharded, and how the job's own tell it.

`shardwise run` becomes the command, so that signals and the exit status are the command's own. No
process of the job knows what the others did, so this small one listens until one has stepped a
sharded optimizer. Its socket is in Linux's abstract namespace, which needs no file.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from contextlib import suppress

_SECONDS = 5.0  # for either side to answer; a process that is stopped must not hold up the other
_NOTHING = "Nothing was sharded on this host: "
# By what was heard, the most telling first.
_VERDICTS = {
    "weights": "Stage 3 sharded a model's weights, and no sharded optimizer made a step.",
    "accelerate_fsdp": _NOTHING + "Accelerate has an FSDP config, and shardwise does not stand in "
    "for that. For stage=3, give it a DeepSpeed config with zero_stage: 3.",
    "fsdp": _NOTHING + "the program calls torch's FSDP itself, and shardwise does not stand in for "
    "that. Use shardwise.ShardedOptimizer with stage=3 in its place.",
    "torch": _NOTHING + "no optimizer made a step through DeepSpeed, fairscale's OSS, torch's "
    "ZeroRedundancyOptimizer, or Lightning's DeepSpeed or FSDP strategy.",
    "nothing": _NOTHING + "no Python process imported torch with shardwise's import hook loaded. "
    "If the command sets PYTHONPATH, keep what it holds already; and run Python without -I or -E.",
}


def address() -> str:
    """The socket's name. The variable holds the command's process id, a dash and a random part."""
    return "\0shardwise-" + os.environ.get("SHARDWISE_RUN", "")


def tell(news: str) -> None:
    """Tell the watcher one word. It may have left, or be on another host."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_SECONDS)
        connection.connect(address())
        connection.sendall(news.encode())
        if news == "end":
            connection.recv(1)  # returns when the watcher has had its say


def tell_of_exit() -> None:
    """Tell of any FSDP in this process. The command itself also waits for the verdict."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    kind = getattr(state, "_shared_state", {}).get("distributed_type")
    if kind == "FSDP" or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        tell("accelerate_fsdp")
    # `fully_shard` makes a subclass for each class of module that it is applied to.
    mixin = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if mixin and any(kind.__name__.startswith("FSDP") for kind in mixin.__subclasses__()):
        tell("fsdp")
    if os.environ.get("SHARDWISE_RUN", "").startswith(f"{os.getpid()}-"):
        tell("end")


def _is_running(pid: int) -> bool:
    """Whether it has not ended. A parent may reap it only after our end of stderr is closed."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def _watch(listener: socket.socket, pid: int) -> None:
    heard = {"nothing"}
    listener.settimeout(0.05)
    while not heard & {"step", "end"}:
        was_running = _is_running(pid)  # asked first, so that no last word is missed
        try:
            connection, _ = listener.accept()
            connection.settimeout(_SECONDS)
            heard.add(connection.recv(64).decode(errors="replace"))
        except OSError:
            if not was_running:
                break
    if "step" not in heard:
        verdict = next(text for news, text in _VERDICTS.items() if news in heard)
        print(f"shardwise: {verdict}", file=sys.stderr, flush=True)


# It forks, so that a command which waits for all its children does not have this one among them.
if __name__ == "__main__" and os.fork() == 0:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _watch(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
