"""The user's groups, followed as they change, and the buckets that their parameters lie in."""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, count
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.router import Router
from shardwise._comm.sync import fingerprint
from shardwise._params.buckets import Bucket, Slot
from shardwise._params.layout import BucketLayout, TensorSpec, flat_layout, whole_layout
from shardwise._params.mesh import Mesh
from shardwise._params.options import SIXTEEN_BIT, Options
from shardwise._params.pipeline import Pipeline
from shardwise._params.validation import UNKNOWN_DTENSOR, check_parameters
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.store import (
    WeightStore,
    changing_shards,
    kind_of,
    store_of,
    stores_of,
)
from shardwise._stage3.weight import WeightShard, weight_of
from shardwise._utils import torch_private
from shardwise._utils.dtensors import is_dtensor, local_of

ParamGroups = list[dict[str, Any]]
State = dict[Any, Any]
_REQUIRES_GRAD = attrgetter("requires_grad")

# On a CPU, small buckets free gradients early and stay in the cache.
_CPU_BUCKET_BYTES = 2 << 20
# On a GPU each collective costs the host, but the last bucket's is not hidden behind backward. So
# a model gets about a dozen, no smaller than DDP's, and no larger than staging should hold.
# Pieces that an inner optimizer saved fit only the same buckets, so these sizes must stay.
_GPU_BUCKETS, _GPU_BUCKET_BYTES = 12, (25 << 20, 100 << 20)


class Parameters:
    """One optimizer's parameters, which are known by index, and their buckets.

    Invariant: a parameter gets its slot in a bucket once it trains, on all ranks together, and a
    slot never changes. A parameter that starts to train later goes into a new bucket, so older
    state never moves between ranks. Sync points compare `signature` to check that the layouts are
    still equal.
    """

    def __init__(
        self,
        outer: Optimizer,
        options: Options,
        router: Router,
        group: Group,
        is_elementwise: bool,
        mesh: Mesh | None = None,
    ) -> None:
        # Weakly, so that dropping the optimizer closes it although hooks hold this object.
        self._outer = weakref.ref(outer)
        self._param_groups, self.defaults = outer.param_groups, outer.defaults
        # Not through the attribute, which records that the script has seen it.
        self._state: State = vars(outer)["state"]
        self.options, self.is_elementwise = options, is_elementwise
        self.params: list[Tensor] = []
        self.index_of: dict[int, int] = {}
        # None in a job with no DTensor.
        self.mesh = mesh
        self.distributions = {} if mesh is None else mesh.distributions
        self.pipeline = Pipeline(self.params, group)
        # The indices in each group, and in all of them.
        self.membership: list[list[int]] = []
        self.members: list[int] = []
        # Those that DDP is told to ignore. Each rank has its own, under the same index.
        self.ignored: set[int] = set()
        self.buckets: list[Bucket] = []
        self.slots: dict[int, Slot] = {}
        self.bucket_of: dict[int, int] = {}
        # Equal on ranks whose layouts are.
        self.signature = 0
        # Counts the changes to `membership` and to any bucket's `pieces`.
        self.generation = 0
        self._router, self._group = router, group
        # For each router, the elements of whole tensors that each of its shards has.
        self._loads: dict[Router, list[int]] = {}
        self._is_alone = len(router.positions) == 1
        self._identities: list[list[int]] = []
        self._placed: list[Tensor] = []
        self._addresses: list[int] = []

    @property
    def param_groups(self) -> ParamGroups:
        if (outer := self._outer()) is not None:
            self._param_groups = outer.param_groups
        return self._param_groups

    @property
    def state(self) -> State:
        if (outer := self._outer()) is not None:
            self._state = vars(outer)["state"]
        return self._state

    @property
    def device(self) -> torch.device | None:
        with torch_private.without_torch_function():
            return self.params[0].device if self.params else None

    @property
    def real_dtype(self) -> torch.dtype:
        """The dtype of norms and factors."""
        is_double = any(bucket.dtype.to_real() == torch.float64 for bucket in self.buckets)
        return torch.float64 if is_double else torch.float32

    def trainable(self) -> list[bool]:
        """Return, for each parameter, whether it takes an averaged gradient."""
        with torch_private.without_torch_function():
            flags = list(map(_REQUIRES_GRAD, self.params))
        for index in self.ignored:
            flags[index] = False
        return flags

    def sharded_among(self, numbers: Iterable[int]) -> list[int]:
        """Return these bucket numbers without those of ignored parameters."""
        return [number for number in numbers if not self.buckets[number].is_ignored]

    def index(self, param: Tensor) -> int:
        if id(param) not in self.index_of:
            self.follow_groups()
        if id(param) not in self.index_of:
            raise ValueError("That tensor is not one of this optimizer's parameters.")
        return self.index_of[id(param)]

    def label(self, index: int) -> str:
        pairs = zip(*listed(self.param_groups), strict=True)
        found = (label for param, label in pairs if param is self.params[index])
        return next(found, "a removed parameter")

    def bucket(self, index: int) -> Bucket:
        return self.buckets[self.bucket_of[index]]

    def bytes_to_offload(self) -> int:
        return bytes_to_offload(self.params, len(self._router.holders), self.options)

    def local(self, index: int) -> Tensor:
        """Return the tensor that has a parameter's memory on this rank."""
        return self.params[index] if self.mesh is None else local_of(self.params[index])

    def group_of(self, index: int) -> Group:
        """Return the ranks over which a parameter's gradient is averaged."""
        return self._group if self.mesh is None else self.mesh.group_of(self.params[index])

    def _spec(self, index: int, kind: Hashable = None) -> TensorSpec:
        param, distribution = self.local(index), self.distributions.get(id(self.params[index]))
        mean_numel = None if distribution is None else distribution.mean_numel
        return TensorSpec(index, param.numel(), param.itemsize, kind, mean_numel)

    def update_dtype(self, index: int) -> torch.dtype:
        return self.bucket(index).update_dtype if index in self.slots else self.params[index].dtype

    def bucket_bytes(self) -> float:
        if self.options.bucket_cap_mb:
            return self.options.bucket_cap_mb * 2**20
        if all(param.is_cpu for param in self.params[:1]):
            return _CPU_BUCKET_BYTES
        specs = map(self._spec, compress(count(), self.trainable()))
        return gpu_bucket_bytes(sum(spec.load * spec.itemsize for spec in specs))

    def refresh(self, rebind: bool = False) -> None:
        """Catch up with edits to the groups, and with parameters that have new memory.

        Without `rebind` only a change of type counts, as a swap of `.data` may yet be undone.
        """
        self.follow_groups()
        if self.mesh is not None and self.mesh.follow_swaps():
            self._placed = [s.local for each in self.buckets if not each.shard for s in each.slots]
        addresses = list(map(Tensor.data_ptr, self._placed))
        if addresses != self._addresses:
            self._follow_memory(addresses, rebind)

    def follow_groups(self) -> None:
        identities = [list(map(id, group["params"])) for group in self.param_groups]
        if identities == self._identities:
            return
        params, labels = listed(self.param_groups)
        check_parameters(params, labels)
        for param, label in zip(params, labels, strict=True):
            if is_dtensor(param) and id(param) not in self.distributions:
                raise ValueError(f"Cannot shard {label}: {UNKNOWN_DTENSOR}.")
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
        new = sorted(set(indices) - self.slots.keys() - self.ignored)
        if not new:
            return
        # Biases and norms sit between all the layers. Kept apart, they hold up no large bucket.
        new.sort(key=lambda index: self.params[index].dim() > 1)
        by_home: dict[tuple[WeightStore | None, Router], list[TensorSpec]] = {}
        for index in new:
            param = self.params[index]
            store, kind = (
                (store_of(param), kind_of(weight_of(param)))
                if is_sharded(param)
                else (None, param.dtype)
            )
            router = self._router if self.mesh is None else self.mesh.router_of(param)
            by_home.setdefault((store, router), []).append(self._spec(index, kind))
            self._leave_shared_memory(self.local(index))
        for (store, router), specs in by_home.items():
            if store is not None:
                store.agree_on_writes()
            for layout in self._layouts(specs, store, router):
                self._add_bucket(layout, store, router)
            facts = [(spec.index, spec.load, spec.itemsize, spec.kind) for spec in specs]
            self.signature = fingerprint([self.signature, facts])
        self.generation += 1

    @torch.inference_mode(False)
    def place_ignored(self) -> None:
        """Give each ignored parameter a bucket, frozen or not, so all ranks number alike."""
        for index in sorted(self.ignored - self.slots.keys()):
            if (param := self.params[index]).is_floating_point() or param.is_complex():
                self._leave_shared_memory(param)
                [layout] = whole_layout([self._spec(index)], [0], -1)
                self._add_bucket(layout, None, self._router, is_ignored=True)
                self.generation += 1

    def _leave_shared_memory(self, param: Tensor) -> None:
        """Give a parameter memory of its own, since spawned ranks share one CPU model."""
        if not self._is_alone and param.is_cpu and param.is_shared():
            param.data = param.data.clone()

    def _layouts(
        self, specs: list[TensorSpec], store: WeightStore | None, router: Router
    ) -> list[BucketLayout]:
        loads = self._loads.setdefault(router, [0] * len(router.holders))
        if self._is_alone:  # it sends nothing, so each tensor may change its dtype alone
            return whole_layout(specs, loads, -1)
        cap = self.bucket_bytes()
        if store is not None and not self.options.bucket_cap_mb:
            cap = store.bucket_bytes(self.params[0].device)
        if self.is_elementwise:
            return flat_layout(specs, len(loads), cap)
        return whole_layout(specs, loads, cap)

    def _add_bucket(
        self,
        layout: BucketLayout,
        store: WeightStore | None,
        router: Router,
        is_ignored: bool = False,
    ) -> None:
        params, shard = [self.local(spec.index) for spec in layout.specs], None
        if store is None:
            self._placed += params
        else:
            shard = store.new_shard(layout, list(map(weight_of, params)))
            shard.is_trained = True
        needed = partial(bytes_to_offload, self.params, len(self._router.holders), self.options)
        bucket = Bucket(
            layout, self.params, self.distributions, router, self.options, shard, needed, is_ignored
        )
        for slot in bucket.slots:
            self.slots[slot.index], self.bucket_of[slot.index] = slot, len(self.buckets)
        self._addresses += [param.data_ptr() for param in params if store is None]
        self.buckets.append(bucket)

    # Stage 3.

    def commit_weight_writes(self) -> None:
        """Bring the script's writes into the stage-3 shards that are about to be stepped.

        Collective.
        """
        if self.options.stage != 3:
            return
        for store in stores_of(self.params):
            store.commit_writes(source=None, waits=False)
        for bucket in self.buckets:
            if bucket.shard is None:
                continue
            for slot in bucket.slots:
                weight = weight_of(slot.param) if is_sharded(slot.param) else None
                if weight is None or weight.shard is not bucket.shard or not weight.fits_shard:
                    raise OutOfStepError(
                        f"Since the optimizer was built, {self.label(slot.index)} changed its "
                        "shape, dtype or device. Convert the model first, then build the optimizer."
                    )

    @contextmanager
    def changing_weights(self, indices: Iterable[int]) -> Iterator[None]:
        """Surround an update of these parameters. Collective, after `commit_weight_writes`."""
        params = [self.params[index] for index in indices]
        if self.options.stage == 3:
            with changing_shards(list(filter(is_sharded, params))):
                yield
            params = [param for param in params if not is_sharded(param)]
        else:
            yield
        # As after the plain optimizer, autograd then refuses a graph that saved the old weights.
        torch.autograd.graph.increment_version(params)

    @property
    def weight_shards(self) -> list[WeightShard]:
        return [bucket.shard for bucket in self.buckets if bucket.shard is not None]

    @torch.inference_mode(False)
    def _follow_memory(self, addresses: list[int], rebind: bool) -> None:
        """Catch up with `model.to(...)` and with assignments to `.data`."""
        if rebind and not self._is_alone:  # two ranks must not update the same memory
            check_parameters(*listed(self.param_groups))
        stop = 0
        for bucket in (each for each in self.buckets if each.shard is None):
            start, stop = stop, stop + len(bucket.slots)
            if addresses[start:stop] == self._addresses[start:stop]:
                continue
            kind = _common_type(bucket)
            if kind != (bucket.dtype, bucket.device):
                self.signature = fingerprint([self.signature, kind[0], kind[1].type])
            elif not rebind:
                continue
            bucket.bind()
            self._addresses[start:stop] = [slot.local.data_ptr() for slot in bucket.slots]
            self.generation += 1


def gpu_bucket_bytes(trainable_bytes: int) -> float:
    """Return the default cap on a GPU's buckets, below stage 3."""
    return min(max(trainable_bytes / _GPU_BUCKETS, _GPU_BUCKET_BYTES[0]), _GPU_BUCKET_BYTES[1])


def bytes_to_offload(params: Sequence[Tensor], shards: int, options: Options) -> int:
    """Estimate what one rank keeps in host memory with Adam."""
    total = 0
    for param in params:
        has_master = options.master_weights and param.dtype in SIXTEEN_BIT
        if options.offload_optimizer and param.requires_grad:
            total += 12 * param.numel() if has_master else 2 * param.nbytes
        if options.offload_gradients and param.requires_grad:
            total += 4 * param.numel() if has_master else param.nbytes
        total += param.nbytes if options.offload_parameters else 0
    return total // shards


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all the optimizer's groups, in order."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def listed(groups: Sequence[Mapping[str, Any]]) -> tuple[list[Tensor], list[str]]:
    """Return the groups' parameters, and what to call each in errors."""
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
    if len(kinds) > 1 or any(slot.local.shape != slot.shape for slot in bucket.slots):
        raise RuntimeError(
            "Since the optimizer was built, a parameter changed its shape, or only some changed "
            "their dtype or device. Resize or convert the model first, then build the optimizer."
        )
    return kinds.pop()


def keys_as_long_as_params(group: Mapping[str, Any]) -> list[str]:
    """Return the keys of a group's sequences that may have an item for each parameter."""
    count = len(group["params"])
    return [
        key
        for key, value in group.items()
        if key != "params" and _is_sequence(value) and 0 < len(value) == count
    ]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (
        isinstance(value, Tensor | np.ndarray) and value.ndim > 0
    )
