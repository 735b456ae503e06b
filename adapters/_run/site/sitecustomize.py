"""What Python runs as it starts: the import hook, then the `sitecustomize` that this one hides."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run_the_next() -> None:
    folders = [os.path.abspath(entry) for entry in sys.path]
    later = folders[folders.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]
    spec = PathFinder.find_spec(__name__, later)
    if spec is not None and spec.loader is not None:
        module = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":  # not when a tool imports every module of shardwise
    if sys.version_info >= (3, 7):  # noqa: UP036 - a system's tools may run on an older Python
        __import__("_shardwise_imports").start()
    _run_the_next()
