"""Which of a model's buffers must take rank 0's values again."""

import weakref
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._params.validation import can_be_copied
from shardwise._utils import torch_private
from shardwise._utils.subclasses import plain_parts

# Its name, itself, and the keys to leave alone.
_Module = tuple[str, "weakref.ref[nn.Module]", Collection[str]]


class Buffers:
    """Only those that may have been written travel, so masks and rotary tables cost nothing.

    Neither BatchNorm's kernel nor a write through `.data` moves a version counter, and comparing
    values would make the host wait. So the storage itself is watched for writes.
    """

    def __init__(self, are_synced: bool) -> None:
        self._are_synced = are_synced
        self._all: list[_Module] = []
        # Those that have buffers; and the others' dictionaries, to see at once if one gains any.
        self._with_buffers: list[_Module] = []
        self._empty: list[Collection[str]] = []
        # An adapter's choices: by module, the keys to leave alone, or None for all.
        self.choices = WeakIdKeyDictionary()
        # Those that the first pass changed. A CUDA graph may go on writing them unseen.
        self.always_due: set[str] = set()

    def follow(self, modules: Mapping[str, nn.Module], ignored: Collection[str]) -> None:
        self._all = []
        keys: dict[str, set[str]] = {}
        for path, _, key in (name.rpartition(".") for name in ignored):
            keys.setdefault(path, set()).add(key)
        for name, module in modules.items():
            left = self.choices.get(module, () if self._are_synced else None)
            if left is not None:
                self._all.append((name, weakref.ref(module), {*left, *keys.get(name, ())}))
        self._sort()

    def _sort(self) -> None:
        self._with_buffers, self._empty = [], []
        for name, reference, left in self._all:
            if (module := reference()) is None:
                continue
            if own := torch_private.own_buffers(module):
                self._with_buffers.append((name, reference, left))
            else:
                self._empty.append(own)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        if any(self._empty):
            self._sort()
        for name, reference, left in self._with_buffers:
            if (module := reference()) is not None:
                for key, buffer in torch_private.own_buffers(module).items():
                    if buffer is not None and key not in left and can_be_copied(buffer):
                        yield f"{name}.{key}", buffer

    def due(self, after_backward: bool) -> dict[str, Tensor]:
        always = self.always_due if after_backward else ()
        return {name: each for name, each in self if name in always or _may_have_changed(each)}


def mark_equal(buffer: Tensor) -> None:
    for part in plain_parts(buffer):
        torch_private.watch_for_writes(part)


def _may_have_changed(buffer: Tensor) -> bool:
    return buffer.numel() > 0 and not all(map(torch_private.is_unwritten, plain_parts(buffer)))
