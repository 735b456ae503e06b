"""torch_xla's constructor, and its three phases of a step, which subclasses override."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise import _torch_private
from shardwise._engine import Engine
from shardwise._gradients.norms import clip_factor
from shardwise._options import SIXTEEN_BIT, check_clip_limit
from shardwise._transport.group import Group
from shardwise._transport.scheme import Scheme, own_subgroup, read_partition
from shardwise._zero_grad import resolve_set_to_none

from .._drop_in import DropIn, build, combined_norm, split_keywords
from . import _rank_state
from ._main_grads import MainGrads
from ._pieces import ShownPieces

RankLists = Sequence[Sequence[int]]


class _NotInitialisedError(RuntimeError, AttributeError):
    """Also an AttributeError, for `hasattr`."""


@dataclass
class _Consolidation:
    at_step: int | None = None


class ZeroRedundancyOptimizer(DropIn):
    """Averages the gradients, clips them and updates a shard, all inside `step`. Needs no DDP.

    Args:
        params: Parameters or groups, on a GPU or a CPU.
        optimizer_class: The optimizer to run.
        optimizer_dtype: float32, the default, gives 16-bit parameters master weights. The
            parameters' own dtype gives them none.
        grad_clipping: Clip the averaged gradients to the global norm `max_norm`, by default 1.0.
        pin_layout: An option of the XLA compiler, which has no meaning here.
        sharding_groups: Lists of global ranks; each list shares one optimizer. By default, all.
        grad_norm_groups: Lists of global ranks that hold different parts of one model, and whose
            norms add up to the one that is clipped.
        lazy_init: Wait for `init_zero()`.
        bucket_cap_mb_all_gather: With `bucket_cap_mb_reduce_scatter`, the size of one message. The
            smaller of those that are set serves both directions.
        use_grad_acc_hook: Add gradients up in `param.main_grad`, in `optimizer_dtype`.
        save_master_weights: Put this rank's pieces of the weights into `state_dict()`.
        higher_cc_precision: Gradients travel in `optimizer_dtype` either way; see `reduce_dtype`.
        defaults: The arguments of `optimizer_class`, and `ShardedOptimizer`'s options.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: RankLists | None = None,
        grad_norm_groups: RankLists | None = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: float = 0,
        bucket_cap_mb_reduce_scatter: float = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        self._options, self._arguments = split_keywords(optimizer_class, defaults)
        if "max_grad_norm" in self._options:
            if max_norm is not None or not grad_clipping:
                raise ValueError("Pass either max_grad_norm, or grad_clipping and max_norm.")
            max_norm = self._options.pop("max_grad_norm") or 0
        check_clip_limit(max_norm)
        self.optimizer_class = optimizer_class
        self.optimizer_dtype = optimizer_dtype or torch.float32
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.pin_layout, self.higher_cc_precision = pin_layout, higher_cc_precision
        self.bucket_cap_mb_all_gather = bucket_cap_mb_all_gather
        self.bucket_cap_mb_reduce_scatter = bucket_cap_mb_reduce_scatter
        self.use_grad_acc_hook, self.save_master_weights = use_grad_acc_hook, save_master_weights
        self._sharding_groups, self._grad_norm_groups = sharding_groups, grad_norm_groups
        self._main_grads = MainGrads()

        # Until `init_zero`, this stands for a plain optimizer, so schedulers can attach to it.
        plain = build(optimizer_class, params, self._arguments)
        self._plain: Optimizer | None = None
        Optimizer.__init__(self, [{"params": []}], plain.defaults)
        self._plain, self.param_groups = plain, plain.param_groups
        if not lazy_init:
            self.init_zero()

    @cached_property
    def _engine(self) -> Engine:  # type: ignore[override]
        raise _NotInitialisedError("With lazy_init=True, call init_zero() first, on every rank.")

    @property
    def inited(self) -> bool:
        return "_engine" in vars(self)

    def init_zero(self) -> None:
        """Collective over the whole job. Shard the parameters as they are now, with no state."""
        options, groups = self._core_options(), self.param_groups
        norm_groups = self._grad_norm_groups
        self._norm_group = None
        if norm_groups is not None:
            self._norm_group = own_subgroup(read_partition(norm_groups, "grad_norm_groups"))

        def build_checked() -> Optimizer:
            self._check_parameters(param for group in groups for param in group["params"])
            return build(self.optimizer_class, groups, self._arguments)

        # Starting runs Optimizer.__init__ again, which would forget the user's hooks.
        before = dict(vars(self))
        hooks = _torch_private.bare_copy(self)
        _torch_private.move_optimizer_hooks(self, hooks)
        vars(self).pop("_engine", None)
        self._plain = None
        try:
            self._start(build_checked, options)
        except BaseException:
            vars(self).update(before)
            raise
        finally:
            _torch_private.move_optimizer_hooks(hooks, self)
        self._pieces, self._consolidation = ShownPieces(self._engine), _Consolidation()
        self._main_grads.close()
        self._watch(_rank_state.listed(self._engine))

    def _core_options(self) -> dict[str, Any]:
        options = dict(self._options)
        options.setdefault("reduce_in_step", options.get("stage") != 1)
        options.setdefault("master_weights", self.optimizer_dtype not in SIXTEEN_BIT)
        caps = (self.bucket_cap_mb_all_gather, self.bucket_cap_mb_reduce_scatter)
        options.setdefault("bucket_cap_mb", min(filter(None, caps), default=None))
        if self.use_grad_acc_hook and not options["reduce_in_step"]:
            raise ValueError("use_grad_acc_hook needs stage=2 and reduce_in_step=True.")
        if self._sharding_groups is not None:
            if options.get("process_group") is not None:
                raise ValueError("sharding_groups and process_group set the same: pass only one.")
            partition = read_partition(self._sharding_groups, "sharding_groups")
            options["process_group"] = own_subgroup(partition)
        return options

    def _check_parameters(self, params: Iterable[Tensor]) -> None:
        wanted = self.optimizer_dtype
        for param in params:
            if param.device.type == "xla":
                raise ValueError(
                    "XLA devices are not supported. Move the model to a GPU or the CPU, or use "
                    "torch_xla's own ZeroRedundancyOptimizer."
                )
            if param.requires_grad and wanted not in (torch.float32, param.dtype):
                raise ValueError(
                    f"optimizer_dtype={wanted} is not supported for a parameter of {param.dtype}. "
                    "Use torch.float32, or the parameters' own dtype."
                )

    def _watch(self, params: list[Tensor]) -> None:
        if self.use_grad_acc_hook:
            self._main_grads.watch(params, self.optimizer_dtype, self._engine)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective, after `init_zero`."""
        if self.inited:
            trial = _torch_private.bare_copy(self.base_optimizer)
            trial.param_groups = []
            Optimizer.add_param_group(trial, param_group)  # lists the parameters, in place
            self._check_parameters(param_group["params"])
            super().add_param_group(param_group)
            self._watch(self.param_groups[-1]["params"])
        elif self._plain is not None:
            self._plain.add_param_group(param_group)

    @property
    def sharding_groups(self) -> RankLists:
        if self._sharding_groups is None:
            return [list(range(self.global_world_size))]
        return self._sharding_groups

    @sharding_groups.setter
    def sharding_groups(self, groups: RankLists | None) -> None:
        if self.inited:
            raise RuntimeError(
                "sharding_groups can be set only before init_zero(). Build with lazy_init=True."
            )
        self._sharding_groups = groups

    @property
    def base_optimizer(self) -> Optimizer:
        """The optimizer that steps this rank's pieces. They have `.grad` between the phases."""
        return self.local_optimizer

    @property
    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else 0

    @property
    def global_world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    @property
    def local_rank(self) -> int:
        """This rank's place in its sharding group."""
        return self._engine.group.rank

    @property
    def local_world_size(self) -> int:
        return self._engine.group.size

    @property
    def device(self) -> torch.device:
        params = _rank_state.listed(self._engine)
        return params[0].device if params else self.join_device

    @_torch_private.never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Collective. Keywords other than `sharding_scheme` go to the inner optimizer's `step`."""
        self._engine.require_open()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with torch.no_grad():
                self._reduce_gradients(**kwargs)
                if self._is_subclass and not self._pieces.are_shown:
                    # It did its own averaging, in `p.grad`, and the pieces have yet to get that.
                    ZeroRedundancyOptimizer._reduce_gradients(self)
                if self.grad_clipping:
                    self._clip_grad_norm(max_norm=self.max_norm)
                self._update_parameters(**kwargs)
        finally:
            self._pieces.hide()
        return loss

    def _reduce_gradients(self, **kwargs: Any) -> None:
        self._pieces.hide()
        with self._main_grads.as_grads():
            super()._reduce_gradients(**kwargs)
            self._show_pieces()

    def _calc_grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm over the sharding group, and then over `grad_norm_groups`."""
        norm = self._own_norm(norm_type)
        return combined_norm(norm, float(norm_type), Group(self._norm_group, norm.device))

    @property
    def _grad_norm(self) -> Tensor | None:
        return self._engine.grad_norm

    @_grad_norm.setter
    def _grad_norm(self, norm: Tensor) -> None:
        """Where torch_xla's subclasses put the norm for `grad_norm` to show."""
        self._engine.grad_norm = norm

    def _own_norm(self, norm_type: float) -> Tensor:
        self._pieces.keep_assignments()
        if self._pieces.are_copies:
            return self._pieces.norm(float(norm_type), self.device)
        with self._main_grads.as_grads():
            return super().clip_grad_norm(None, norm_type)

    def _clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor | None:
        self.clip_grad_norm(max_norm, norm_type)
        return None

    @torch.no_grad()
    def clip_grad_norm(self, max_norm: float | None, norm_type: float | str = 2.0) -> Tensor:
        """Collective. Returns the norm before clipping, which spans `grad_norm_groups` too."""
        if self._norm_group is None and not self._is_subclass:
            with self._main_grads.as_grads():
                return super().clip_grad_norm(max_norm, norm_type)
        limit, order = None if max_norm is None else float(max_norm), float(norm_type)
        check_clip_limit(limit)
        norm = self._calc_grad_norm(order)
        self._multiply(clip_factor(limit, float(norm)) if limit else 1.0, order)
        self._grad_norm = norm
        return norm

    def _multiply(self, factor: float, order: float) -> None:
        if factor == 1:
            return
        if self._pieces.are_copies:
            self._pieces.keep_assignments()
            self._pieces.multiply(factor)
            return
        with self._main_grads.as_grads():
            # The limit at which the sharding group's own norm gives that factor.
            self._engine.clip(factor * (float(self._own_norm(order)) + 1e-6), order)
        if self._pieces.are_shown:
            self._show_pieces()

    def _update_parameters(self, **kwargs: Any) -> None:
        with self._pieces.updating(), self._main_grads.as_grads():
            super()._update_parameters(**kwargs)

    def allgather_weights_and_update_full_parameter(
        self, sharding_scheme: Scheme | None = None
    ) -> None:
        """Collective. Put `base_optimizer`'s pieces, from all ranks, into the model."""
        self._engine.scheme_factor(sharding_scheme)
        self._engine.gather_weights()
        self._consolidation.at_step = None

    def _get_sharding_scheme(self, kwargs: Mapping[str, Any]) -> Any:
        if kwargs.get("sharding_scheme") is not None:
            return kwargs["sharding_scheme"]
        group = self._sharding_groups
        return [{"scale_factor": 1.0, "sharding_group": group, "group_size": self.local_world_size}]

    @staticmethod
    def _sync_param_groups(
        src_param_groups: Sequence[Mapping[str, Any]], dst_param_groups: Sequence[dict[str, Any]]
    ) -> None:
        for source, target in zip(src_param_groups, dst_param_groups, strict=True):
            target.update(
                item for item in source.items() if item[0] not in ("params", "param_names", "fused")
            )

    @property
    def _is_subclass(self) -> bool:
        return type(self) is not ZeroRedundancyOptimizer

    def _show_pieces(self) -> None:
        if self._is_subclass:
            self._pieces.show(partial(ZeroRedundancyOptimizer._update_parameters, self))

    @_torch_private.never_compiled
    def zero_grad(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        """Make the gradients zero, or with `set_to_none=True` drop them. Takes both spellings."""
        drop = resolve_set_to_none(set_to_none, set_grads_to_None, default=False)
        self._main_grads.zero(drop)
        if self.inited:
            super().zero_grad(drop)
        else:
            Optimizer.zero_grad(self, drop)

    def full_grad(self, param: Tensor) -> Tensor | None:
        with self._main_grads.as_grads():
            return super().full_grad(param)

    def remove_hooks(self) -> None:
        """Stop `use_grad_acc_hook`: from now on gradients stay in `.grad`."""
        self._main_grads.close()

    def close(self) -> None:
        self.remove_hooks()
        super().close()

    def get_shape_info(self) -> dict[int, torch.Size]:
        params = (param for group in self.param_groups for param in group["params"])
        return {number: param.shape for number, param in enumerate(params)}

    def consolidate_state_dict(
        self, to: int | None = None, *, recipient_rank: int | None = None
    ) -> None:
        """Collective. Until the next step, the recipient's `state_dict()` is in plain format."""
        super().consolidate_state_dict(to, recipient_rank=recipient_rank)
        is_recipient = (to or recipient_rank or 0) in (-1, self.local_rank)
        self._consolidation.at_step = self._engine.steps if is_recipient else None

    def state_dict(self) -> dict[str, Any]:
        """This rank's pieces; never collective. Every rank saves its own."""
        if self._consolidation.at_step == self._engine.steps:
            return super().state_dict()
        for hook in _torch_private.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        with torch.no_grad():
            saved = _rank_state.save(self._engine, self.save_master_weights)
        for hook in _torch_private.optimizer_hooks(self, "state_dict_post"):
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call it on every rank, with that rank's own state or with a state in plain format."""
        if not self.inited:
            self.init_zero()
        self._consolidation.at_step = None
        if not isinstance(state_dict, Mapping) or "base_state" not in state_dict:
            super().load_state_dict(state_dict)
            return
        for hook in _torch_private.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        with torch.no_grad():
            _rank_state.load(self._engine, state_dict)
        for hook in _torch_private.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)
