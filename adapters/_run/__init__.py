"""Standing in for other sharding libraries, in programs that are not edited. See docs/run.md.

The environment carries it to every process of a job. Python runs `site/sitecustomize.py` as it
starts, because that folder is on PYTHONPATH, and `bin` gives the `deepspeed` command.
"""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

_SITE, _BIN = (str(Path(__file__).with_name(name)) for name in ("site", "bin"))


def extend_environment() -> None:
    """Make the processes that this one starts, or becomes, load the import hook."""
    for variable, folder, unset in (("PYTHONPATH", _SITE, ""), ("PATH", _BIN, os.defpath)):
        inherited = os.environ.get(variable, unset)
        if inherited.partition(os.pathsep)[0] != folder:
            os.environ[variable] = os.pathsep.join(filter(None, [folder, inherited]))
    os.environ["SHARDWISE_PYTHON"] = sys.executable


def is_hooked() -> bool:
    """Whether this process has had the stand-ins on its path, from a parent or from `hook`."""
    return _SITE in sys.path


def hook() -> Any:
    """Start the import hook in this process if it has not started, and return its module."""
    if not is_hooked():
        sys.path.insert(1, _SITE)  # scripts take the first entry for their own folder
    imports = importlib.import_module("_shardwise_imports")
    imports.start()
    return imports


def watcher() -> Any:
    """The module of the process that says when nothing was sharded."""
    return importlib.import_module(f"{__name__}.site._shardwise_watcher")
