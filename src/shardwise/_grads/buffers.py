"""Which of a model's buffers must take rank 0's values again."""

import weakref
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._params import can_be_copied
from shardwise._utils import plain_parts, torch_private


class Buffers:
    """Only those that may have been written travel, so masks and rotary tables cost nothing.

    Neither BatchNorm's kernel nor a write through `.data` moves a version counter, and comparing
    values would make the host wait. So the storage itself is watched for writes.
    """

    def __init__(self, are_synced: bool) -> None:
        self._are_synced = are_synced
        self._modules: list[tuple[str, weakref.ref[nn.Module], Collection[str]]] = []
        # An adapter's choices: by module, the keys to leave alone, or None for all.
        self.choices = WeakIdKeyDictionary()
        # Those that the first pass changed. A CUDA graph may go on writing them unseen.
        self.always_due: set[str] = set()

    def follow(self, modules: Mapping[str, nn.Module], ignored: Collection[str]) -> None:
        self._modules = []
        keys: dict[str, set[str]] = {}
        for path, _, key in (name.rpartition(".") for name in ignored):
            keys.setdefault(path, set()).add(key)
        for name, module in modules.items():
            left = self.choices.get(module, () if self._are_synced else None)
            if left is not None:
                self._modules.append((name, weakref.ref(module), {*left, *keys.get(name, ())}))

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, reference, left in self._modules:
            if (module := reference()) is not None and (own := torch_private.own_buffers(module)):
                for key, buffer in own.items():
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
