"""Network namespaces that stand in for hosts, made with `unshare` and no privileges."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_RESULT = "result: "
# With a PID namespace, every process of the job ends with the first.
_ISOLATE = [
    "unshare",
    "--user",
    "--map-root-user",
    "--net",
    "--pid",
    "--kill-child",
    "--mount-proc",
]


def run_isolated(module: str, *arguments: str, seconds: float) -> Any:
    """Run a module with no network but what it makes, and return what its job gives `hand_back`."""
    finished = subprocess.run(
        [*_ISOLATE, sys.executable, "-m", module, *arguments],
        cwd=Path(__file__).resolve().parents[1],
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    if finished.returncode:
        raise RuntimeError(f"The job of {module} failed:\n{finished.stdout}{finished.stderr}")
    return json.loads(finished.stdout.partition(_RESULT)[2].splitlines()[0])


def hand_back(result: Any) -> None:
    """Give `run_isolated` its result, which must fit in JSON."""
    print(_RESULT + json.dumps(result), flush=True)


def new_host() -> int:
    """Inside `run_isolated`, make a network namespace. Returns the process that holds it."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    return holder.pid


def enter(host: int) -> list[str]:
    """The words that run a command on that host."""
    return ["nsenter", f"--target={host}", "--net"]
