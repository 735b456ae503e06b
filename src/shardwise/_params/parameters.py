"""The user's groups, followed as they change, and the buckets that their parameters lie in."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm import fingerprint
from shardwise._params.buckets import Bucket, Slot
from shardwise._params.layout import Entry, flat_layout, whole_layout
from shardwise._params.options import Options
from shardwise._params.validation import check_parameters

Groups = list[dict[str, Any]]
State = dict[Any, Any]

# On a CPU, small buckets free gradients early and stay in the cache.
_CPU_BUCKET_BYTES = 2 << 20
# On a GPU each collective costs the host, but the last bucket's is not hidden behind backward. So
# a model gets about a dozen, no smaller than DDP's, and no larger than staging should hold.
_GPU_BUCKETS, _GPU_BUCKET_BYTES = 12, (25 << 20, 100 << 20)


class Parameters:
    """Parameters are known by index, and get a slot once they train. Slots never change."""

    def __init__(
        self, outer: Optimizer, options: Options, position: int, ranks: int, is_elementwise: bool
    ) -> None:
        # Weakly, so that dropping the optimizer closes it although hooks hold this object.
        self._outer = weakref.ref(outer)
        self._groups, self.defaults = outer.param_groups, outer.defaults
        # Not through the attribute, which notes that the script has seen it.
        self._state: State = vars(outer)["state"]
        self.options, self.is_elementwise = options, is_elementwise
        self.params: list[Tensor] = []
        self.index_of: dict[int, int] = {}
        # The indices in each group, and in all of them.
        self.membership: list[list[int]] = []
        self.members: list[int] = []
        self.buckets: list[Bucket] = []
        self.slots: dict[int, Slot] = {}
        self.bucket_of: dict[int, int] = {}
        # Equal on ranks whose layouts are.
        self.signature = 0
        # Counts the changes to `membership` and to any bucket's `pieces`.
        self.generation = 0
        self._position, self._loads = position, [0] * ranks
        self._identities: list[list[int]] = []
        self._placed: list[Tensor] = []
        self._addresses: list[int] = []

    @property
    def groups(self) -> Groups:
        if (outer := self._outer()) is not None:
            self._groups = outer.param_groups
        return self._groups

    @property
    def state(self) -> State:
        if (outer := self._outer()) is not None:
            self._state = vars(outer)["state"]
        return self._state

    @property
    def device(self) -> torch.device | None:
        return self.params[0].device if self.params else None

    @property
    def real_dtype(self) -> torch.dtype:
        """Of norms and factors."""
        is_double = any(bucket.dtype.to_real() == torch.float64 for bucket in self.buckets)
        return torch.float64 if is_double else torch.float32

    def trainable(self) -> list[bool]:
        return [param.requires_grad for param in self.params]

    def index(self, param: Tensor) -> int:
        if id(param) not in self.index_of:
            self.follow_groups()
        if id(param) not in self.index_of:
            raise ValueError("That tensor is not one of this optimizer's parameters.")
        return self.index_of[id(param)]

    def label(self, index: int) -> str:
        pairs = zip(*listed(self.groups), strict=True)
        found = (label for param, label in pairs if param is self.params[index])
        return next(found, "a removed parameter")

    def bucket(self, index: int) -> Bucket:
        return self.buckets[self.bucket_of[index]]

    def update_dtype(self, index: int) -> torch.dtype:
        return self.bucket(index).update_dtype if index in self.slots else self.params[index].dtype

    def bucket_bytes(self) -> float:
        if self.options.bucket_cap_mb:
            return self.options.bucket_cap_mb * 2**20
        if all(param.is_cpu for param in self.params[:1]):
            return _CPU_BUCKET_BYTES
        total = sum(param.nbytes for param in self.params if param.requires_grad)
        return min(max(total / _GPU_BUCKETS, _GPU_BUCKET_BYTES[0]), _GPU_BUCKET_BYTES[1])

    def refresh(self, rebind: bool = False) -> None:
        """Without `rebind` only a change of type counts, as a swap of `.data` may yet be undone."""
        self.follow_groups()
        addresses = list(map(Tensor.data_ptr, self._placed))
        if addresses != self._addresses:
            self._follow_memory(addresses, rebind)

    def follow_groups(self) -> None:
        identities = [list(map(id, group["params"])) for group in self.groups]
        if identities == self._identities:
            return
        params, labels = listed(self.groups)
        check_parameters(params, labels)
        for param in params:
            if self.index_of.setdefault(id(param), len(self.params)) == len(self.params):
                self.params.append(param)
        self.membership = [[self.index_of[each] for each in group] for group in identities]
        self.members = [index for group in self.membership for index in group]
        self._identities = identities
        self.generation += 1

    @torch.inference_mode(False)
    def place(self, indices: Iterable[int]) -> None:
        """Give these a slot, in new buckets. Every rank must place the same parameters together."""
        new = sorted(set(indices) - self.slots.keys())
        if not new:
            return
        # Biases and norms sit between all the layers. Kept apart, they hold up no large bucket.
        new.sort(key=lambda index: self.params[index].dim() > 1)
        ranks, entries = len(self._loads), []
        for index in new:
            param = self.params[index]
            entries.append(Entry(index, param.numel(), param.itemsize, param.dtype))
            # Spawned ranks inherit one copy of a CPU model, in shared memory.
            if ranks > 1 and param.is_cpu and param.is_shared():
                param.data = param.data.clone()
        if ranks > 1 and self.is_elementwise:
            layouts = flat_layout(entries, ranks, self.bucket_bytes())
        else:
            # One rank sends nothing, so each tensor is a bucket and may change its dtype alone.
            layouts = whole_layout(entries, self._loads, self.bucket_bytes() if ranks > 1 else -1)
        for layout in layouts:
            bucket = Bucket(layout, self.params, self._position, self.options)
            for slot in bucket.slots:
                self.slots[slot.index], self.bucket_of[slot.index] = slot, len(self.buckets)
                self._placed.append(slot.param)
                self._addresses.append(slot.param.data_ptr())
            self.buckets.append(bucket)
        self.signature = fingerprint([self.signature, entries])
        self.generation += 1

    @torch.inference_mode(False)
    def _follow_memory(self, addresses: list[int], rebind: bool) -> None:
        """Catch up with `model.to(...)` and with assignments to `.data`."""
        if rebind and len(self._loads) > 1:  # two ranks must not update the same memory
            check_parameters(*listed(self.groups))
        stop = 0
        for bucket in self.buckets:
            start, stop = stop, stop + len(bucket.slots)
            if addresses[start:stop] == self._addresses[start:stop]:
                continue
            kind = _common_type(bucket)
            if kind != (bucket.dtype, bucket.device):
                self.signature = fingerprint([self.signature, kind[0], kind[1].type])
            elif not rebind:
                continue
            bucket.bind()
            self._addresses[start:stop] = [slot.param.data_ptr() for slot in bucket.slots]
            self.generation += 1


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Those of all its groups, in order."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def listed(groups: Sequence[Mapping[str, Any]]) -> tuple[list[Tensor], list[str]]:
    """The parameters, and what to call them in errors."""
    params, labels = [], []
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for place, param in enumerate(group["params"]):
            params.append(param)
            name = repr(names[place]) if place < len(names) else place
            labels.append(f"parameter {name} of group {number}")
    return params, labels


def _common_type(bucket: Bucket) -> tuple[torch.dtype, torch.device]:
    kinds = {(slot.param.dtype, slot.param.device) for slot in bucket.slots}
    if len(kinds) > 1 or any(slot.param.shape != slot.shape for slot in bucket.slots):
        raise RuntimeError(
            "Since the optimizer was built, a parameter changed its shape, or only some changed "
            "their dtype or device. Resize or convert the model first, then build the optimizer."
        )
    return kinds.pop()
