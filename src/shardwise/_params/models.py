"""The models around an optimizer's parameters: the one that it was given, and those it finds."""

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._comm.group import Group
from shardwise._comm.sync import fingerprint, gather_objects, sync_ranks
from shardwise._utils.modules import Ignored, holders_of, submodules


@dataclass
class Models:
    """Outermost modules, in an order that all ranks share."""

    given: list[nn.Module]
    found: list[nn.Module]
    # Parts of found models that are so alike that the ranks may have put them in another order.
    ambiguous: list[nn.Module]
    ignored: Ignored


class Holders:
    """The live modules that hold any of some parameters. Building this communicates nothing."""

    def __init__(self, params: Sequence[Tensor], given: Sequence[nn.Module], group: Group) -> None:
        self._given, self._group = given, group
        # Each with the places of the parameters in it. On one rank none are sought.
        self.holders: list[tuple[nn.Module, list[int]]] = []
        if group.size > 1:
            gc.collect()  # a wrapper that the script has dropped must not count
            self.holders = holders_of(params)
        inside = {id(param) for module in given for param in module.parameters()}
        self._covered = {place for place, param in enumerate(params) if id(param) in inside}
        modules = [module for module, _ in self.holders]
        # On one rank everything is its own, with no need to say so.
        self.ignored = Ignored([*given, *modules] if group.size > 1 else ())
        self.is_under_ddp = any(isinstance(each, DistributedDataParallel) for each in modules)

    def agree(self) -> Models:
        """Return the models that all ranks have. Collective.

        A wrapper that only some ranks have, as for an average of the weights, is no model.
        """
        if self._group.size == 1:
            return Models([], [], [], self.ignored)
        # Models are sought only for what the given ones lack, and never around a given one.
        given = set(map(id, self._given))
        keys = {
            id(module): fingerprint([type(module).__qualname__, places])
            for module, places in self.holders
            if not self._covered.issuperset(places)
            and given.isdisjoint(map(id, submodules([module])))
        }
        own = sorted(keys.values())
        common = Counter(own)
        if sync_ranks(self._group, "models", at=fingerprint(own)).differs("at"):
            for theirs in gather_objects(self._group, own):
                common &= Counter(theirs)
        shared = [module for module, _ in self.holders if keys.get(id(module)) in common]
        inner = set(map(id, submodules(child for each in shared for child in each.children())))
        outermost = [module for module in shared if id(module) not in inner]
        order = {id(each): (keys[id(each)], _outline(each)) for each in outermost}
        outermost.sort(key=lambda module: order[id(module)])
        ambiguous: list[nn.Module] = []
        for _, alike in groupby(outermost, key=lambda module: order[id(module)]):
            parts = [submodules([module]) for module in alike]
            in_all = set.intersection(*(set(map(id, each)) for each in parts))
            ambiguous += (part for each in parts for part in each if id(part) not in in_all)
        return Models(list(self._given), outermost, ambiguous, self.ignored)


def _outline(module: nn.Module) -> str:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return str([(name, nn.parameter.is_lazy(each) or each.shape) for name, each in tensors])
