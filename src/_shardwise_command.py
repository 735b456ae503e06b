"""The entry point of the `shardwise` command. It is outside the package, which imports torch.

`shardwise run` becomes the user's command, which would inherit what that import does to a process:
it takes seconds, sets variables, and under OMP_PROC_BIND binds the process to one core.
"""

import importlib
import importlib.util
import sys


def main() -> int:
    words = sys.argv[1:]
    if words[:1] != ["run"] or words[1:2] in (["-h"], ["--help"]):
        return int(importlib.import_module("shardwise.adapters.cli").main())
    # The package with its `__init__` not run. This process uses nothing else of it.
    spec = importlib.util.find_spec("shardwise")
    assert spec is not None
    sys.modules.setdefault("shardwise", importlib.util.module_from_spec(spec))
    return int(importlib.import_module("shardwise.adapters._run.command").become(words[1:]))
