"""Gradients in a model with DTensors: their hooks, and torch's clips at stage 1."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise._comm.sync import sync_ranks
from shardwise._grads import norms
from shardwise._grads.full_grad import Access
from shardwise._grads.grad_tensor import GradTensor
from shardwise._params.mesh import Mesh
from shardwise._params.parameters import Parameters
from shardwise._utils import overrides, torch_private
from shardwise._utils.dtensors import global_of, is_dtensor, local_of
from shardwise._utils.modules import hook_gradient


class ReducerLike(Protocol):
    """What `MeshHooks` needs of its `Reducer`, in reducer.py, which documents these."""

    parameters: Parameters
    is_syncing: bool

    def on_gradient(self, index: int, param: Tensor, local: Tensor | None) -> None: ...
    def accumulate(self, index: int, gradient: Tensor) -> None: ...


class DTensorGrad(GradTensor):
    """The grad tensor of a DTensor. It has the global shape, and reads as a DTensor."""

    __slots__ = ()

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # DTensor's dispatch would take this for a plain tensor, and refuse it. A mode goes first.
        operands = torch_private.leaves((args, kwargs)) if len(args) > 1 or kwargs else ()
        mode: Any = _GradsFirst if any(map(is_dtensor, operands)) else nullcontext
        with torch_private.without_torch_function(), mode():
            return func(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name in ("device_mesh", "placements"):
            return getattr(self.reducer.parameters.params[self.param_index], name)
        if name in ("to_local", "full_tensor", "redistribute"):
            return getattr(self.full(Access.SHARE), name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")


class _GradsFirst(torch_private.DispatchMode):
    """Sends each operator that has a grad tensor among its operands to that one's dispatch."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(each, GradTensor) for each in types):
            return GradTensor.__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


class MeshHooks:
    """The hooks on the parameters of a model with DTensors, plain ones included.

    Such a model may finish a gradient in a hook of its own, as by summing it over a mesh, and may
    add that hook after ours. So ours goes last, and the others see only this pass's own gradient.

    An expert's gradient holds the sum over all the ranks that sent it tokens. It is scaled as
    autograd delivers it, so that its mean over the replicas is the mean over all ranks. Whatever
    the script then reads, writes or assigns needs no further factor.
    """

    def __init__(self, reducer: ReducerLike, mesh: Mesh) -> None:
        self._reducer, self._mesh = reducer, mesh
        # By index: the key of our hook; and the grad tensor, while it is out of `p.grad`.
        self._keys: dict[int, int] = {}
        self._set_aside: dict[int, Tensor] = {}
        self._swaps: overrides.Lease | None = None

    def add(self, index: int, param: Tensor) -> list[RemovableHandle]:
        self._swaps = self._swaps or overrides.SWAPS.lease(self._after_swap)
        if self._swaps is None:
            overrides.refuse("see `model.to(...)` drop a DTensor's hooks", "Pass stage=1.")
        self._after_swap(param)  # there may have been one since an earlier optimizer hooked it
        handles = hook_gradient(param, partial(self._before_accumulating, index), is_before=True)
        if not self._reducer.parameters.options.reduce_in_step:
            for handle in hook_gradient(param, partial(self._on_gradient, index)):
                self._keys[index] = handle.id
                handles.append(handle)
        return handles

    def _after_swap(self, tensor: Tensor) -> None:
        """Hook a DTensor again right after `model.to(...)`, so no gradient comes unscaled."""
        if id(tensor) in self._mesh.distributions:
            torch_private.attach_hooks_again(tensor)

    def close(self) -> None:
        if self._swaps is not None:
            self._swaps.close()
        self._swaps = None

    def _before_accumulating(self, index: int, grad: Tensor | None) -> Tensor | None:
        param = self._reducer.parameters.params[index]
        if len(hooks := torch_private.gradient_hooks(param)) > 1 and index in self._keys:
            hooks[self._keys[index]] = hooks.pop(self._keys[index])
            # `torch.autograd.grad` calls this hook too, and then none of the others.
            if isinstance(param.grad, GradTensor) and torch_private.will_get_gradient(param):
                self._set_aside[index], param.grad = param.grad, None
        factor = self._mesh.expert_factors.get(id(param))
        return None if factor is None or grad is None else grad * factor

    def _on_gradient(self, index: int, param: Tensor) -> None:
        if (earlier := self._set_aside.pop(index, None)) is not None:
            if param.grad is not None:
                self._reducer.accumulate(index, param.grad)
            param.grad = earlier
        local = self.contribution(param, param.grad) if is_dtensor(param.grad) else None
        self._reducer.on_gradient(index, param, local)

    def contribution(self, param: Any, grad: Any) -> Tensor:
        """Return the local tensor that a gradient from autograd adds to the mean over the replicas.

        The ranks over which a Partial gradient is to be summed are among those. So where it is
        about to be reduced, a factor saves a collective. In float16 that factor could overflow.
        """
        if not is_dtensor(grad) or grad.placements == param.placements:
            return self._mesh.to_local(param, grad)
        pairs = enumerate(zip(grad.placements, param.placements, strict=True))
        differing = {dim: (theirs, own) for dim, (theirs, own) in pairs if theirs != own}
        is_sum = all(
            type(a).__name__ == "Partial" and a.is_partial("sum") and b.is_replicate()
            for a, b in differing.values()
        )
        is_reduced_next = self._reducer.is_syncing and torch_private.is_in_backward()
        if not (is_sum and is_reduced_next) or grad.dtype == torch.float16:
            return self._mesh.to_local(param, grad)
        return local_of(grad) * math.prod(map(param.device_mesh.size, differing))


def norm_of_local(mesh: Mesh, param: Tensor, local: Tensor, order: float) -> Tensor:
    """Return the norm of a DTensor's gradient from its local tensor. Collective over its mesh."""
    wide = local.to(torch.promote_types(local.dtype, torch.float32))
    norm: Tensor = global_of(torch.linalg.vector_norm(mesh.to_placed(param, wide), order))
    return norm


# Stage 1 and `reduce_in_step`, where `p.grad` is an ordinary tensor or a DTensor.


def settled_local(mesh: Mesh, param: Tensor, grad: Tensor) -> Tensor:
    """Return a gradient's local tensor, so that writes to it count. A Partial one is summed."""
    local = mesh.to_local(param, grad)
    if is_dtensor(param) and local is not local_of(grad):
        param.grad = mesh.to_placed(param, local)
    return local


def partial_norm(
    mesh: Mesh, grads: Mapping[Tensor, Tensor], order: float, device: torch.device
) -> Tensor:
    """Return the partial norm of all of these parameters' local gradients. Collective."""
    by_group: dict[int, list[Tensor]] = {1: []}
    for param, grad in grads.items():
        by_group.setdefault(mesh.group_of(param).size, []).append(grad)
    own = torch.stack(
        [
            norms.total_partial_norm(alike, order, device) / (1 if order == torch.inf else copies)
            for copies, alike in by_group.items()
        ]
    )
    sync_ranks(mesh.group, "a gradient norm over a mesh")
    return norms.all_reduce_norms_(
        own.max() if order == torch.inf else own.sum(), order, mesh.group
    )


class MixedGradients:
    """Has torch's clips and GradScaler take DTensors beside plain tensors, while it lives."""

    def __init__(self) -> None:
        self._leases = [overrides.CLIPS.lease(_clip), overrides.DTENSOR_UNSCALE.lease(_unscale)]

    def close(self) -> None:
        for lease in filter(None, self._leases):
            lease.close()


def _is_mixed(grads: list[Any]) -> bool:
    return len({grad.device_mesh if is_dtensor(grad) else None for grad in grads}) > 1


def _clip(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    present: list[Any] = [param for param in params if param.grad is not None]
    if not _is_mixed([param.grad for param in present]):
        return clip(params or parameters, *args, **kwargs)
    for param in (param for param in present if is_dtensor(param.grad)):
        param.grad = param.grad.redistribute(placements=param.placements)
    if overrides.name_of_clip(clip) == "clip_grad_norm_":
        return _clip_norm(present, *args, **kwargs)
    return clip([SimpleNamespace(grad=local_of(p.grad)) for p in present], *args, **kwargs)


def _clip_norm(
    params: list[Any],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    utils, by_mesh = torch.nn.utils, _by_mesh([param.grad for param in params])
    each = [
        global_of(utils.get_total_norm(g, norm_type, foreach=foreach)) for g in by_mesh.values()
    ]
    total = utils.get_total_norm(each, norm_type, error_if_nonfinite)
    holders: Any = [SimpleNamespace(grad=local_of(param.grad)) for param in params]
    utils.clip_grads_with_norm_(holders, max_norm, total, foreach)
    return total


def _by_mesh(grads: list[Any]) -> dict[Any, list[Tensor]]:
    found: dict[Any, list[Tensor]] = {}
    for grad in grads:
        key = (grad.device_mesh, grad.placements) if is_dtensor(grad) else None
        found.setdefault(key, []).append(grad)
    return found


def _unscale(stock: Callable[..., None], grads: list[Tensor], *args: Tensor) -> None:
    """Unscale each kind apart. The flag spreads over each mesh, since all write to the same one."""
    by_mesh = _by_mesh(grads)
    if plain := by_mesh.pop(None, None):
        torch_private.check_and_unscale_(plain, *args)
    for alike in by_mesh.values():
        stock(alike, *args)
