"""Spares each interpreter that a test starts the collector's searches of what it imports.

They take a third of the time of an import of torch. So objects are frozen as they come, until the
script has a module or a process group: those stay visible, as they are in a user's process.
"""

import atexit
import gc
import sys
from itertools import chain, starmap


def _has_begun():
    module = getattr(sys.modules.get("torch.nn.modules.module"), "Module", None)
    if module is None:
        return False
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if world is not None and world.default_pg is not None:
        return True
    # In one call, since a thread that is building a tuple fails if anything else refers to it.
    kinds = set(map(type, chain.from_iterable(starmap(gc.get_objects, [()]))))
    # transformers makes its activations as it is imported.
    return any(
        issubclass(kind, module) and kind.__module__ != "transformers.activations" for kind in kinds
    )


def _before_a_collection(phase, _):
    if phase == "start":
        if _has_begun():
            gc.callbacks.remove(_before_a_collection)
        else:
            gc.freeze()


@atexit.register
def _end_as_a_users_process():
    if "shardwise" in sys.modules:  # its objects must be destroyed, which frozen cycles prevent
        if _before_a_collection in gc.callbacks:
            gc.callbacks.remove(_before_a_collection)
        gc.unfreeze()


gc.set_threshold(50_000)
gc.callbacks.append(_before_a_collection)
