"""Checks that a save holds the state of a single step, which may not be so after Ctrl-C."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from torch.optim import Optimizer

from shardwise._comm.store_barrier import is_interrupted
from shardwise._grads.consistency import read_hyperparameters
from shardwise._optim.engine import live_engines

from .files import CheckpointError
from .models import Models, parameters_in
from .optimizers import engine_of, unwrapped

_KEPT = "Nothing was saved, and an older checkpoint is as it was."


def require_fully_updated(model: Models, optimizers: Mapping[str, Optimizer]) -> None:
    """Raise if an unfinished step or load has left this rank's state partly updated.

    Every live sharded optimizer that holds one of the model's parameters is checked, even if it is
    not being saved, because its step changes the weights too.
    """
    ids = set(map(id, parameters_in(model)))
    stepping = (each for each in live_engines if not ids.isdisjoint(each.parameters.index_of))
    for engine in (*filter(None, map(engine_of, optimizers.values())), *stepping):
        engine.state.require_fully_updated(CheckpointError)

    # Plain optimizers and models do not record an unfinished step or load, so look for one in the
    # traceback of the exception that is being handled.
    plain = {id(unwrapped(each)) for each in optimizers.values() if engine_of(each) is None}
    for frame, _ in traceback.walk_tb(sys.exc_info()[2]):
        call = frame.f_code.co_name
        is_step = call == "step" and id(frame.f_locals.get("self")) in plain
        if is_step or (call == "load_checkpoint" and is_interrupted()):
            raise CheckpointError(
                f"The exception that is being handled came from inside {call}, which did not "
                f"finish. {_KEPT}"
            )


def progress_of(optimizers: Mapping[str, Optimizer]) -> list[str]:
    """Describe each sharded optimizer's step count and hyperparameters, for ranks to compare.

    The descriptions differ if one rank has stepped its optimizer, or had a scheduler change a
    hyperparameter, and another has not.
    """
    facts = []
    for engine in filter(None, map(engine_of, optimizers.values())):
        facts.append(f"{engine.steps} steps")
        for number, group in enumerate(read_hyperparameters(engine.parameters)):
            facts += (f"{name}={value} in group {number}" for name, value in group.items())
    return facts


def require_same_progress(
    rank: int, own: Sequence[str], leader: int, first: Sequence[str], drifted: Sequence[str]
) -> None:
    """Raise if this rank is not at the same point of training as the rank `leader`.

    `own` and `first` are the results of `progress_of` on this rank and on that one. `drifted` names
    the parameters whose values differ from that rank's.
    """
    pairs = zip_longest(own, first, fillvalue="nothing")
    causes = [
        f"{ours} where rank {leader} has {theirs}" for ours, theirs in pairs if ours != theirs
    ]
    if drifted and is_interrupted():  # at other times replicas may differ by design
        causes.append(f"another value of {drifted[0]!r} than rank {leader}")
    if causes:
        raise CheckpointError(
            f"The ranks are not at the same point of training: rank {rank} has {causes[0]}. "
            f"{_KEPT} Save between two steps, once every rank has stepped its schedulers."
        )
