"""torch_xla's constructor, and its three phases of a step, which subclasses override."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise.integration import (
    Controls,
    DropIn,
    Options,
    build_optimizer,
    combine_norms,
    parameters_of,
    resolve_set_to_none,
    split_options,
    subgroup,
)

from ._main_grads import MainGrads

RankLists = Sequence[Sequence[int]]
# torch_xla's keys in a rank's state dict, for the core's. Ours adds `shard_info`.
_KEYS = {
    "state": "base_state",
    "param_groups": "param_groups",
    "shapes": "shape_info",
    "weights": "sharded_master_weights",
    "shard_info": "shard_info",
}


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
        higher_cc_precision: Gradients are summed in `optimizer_dtype` either way.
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
        self._options, self._arguments = split_options(optimizer_class, defaults)
        if "max_grad_norm" in self._options:
            if max_norm is not None or not grad_clipping:
                raise ValueError("Pass either max_grad_norm, or grad_clipping and max_norm.")
            max_norm = self._options.pop("max_grad_norm") or 0
        Options(max_grad_norm=max_norm)  # raises on a bad limit
        self.optimizer_class = optimizer_class
        self.optimizer_dtype = optimizer_dtype or torch.float32
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.pin_layout, self.higher_cc_precision = pin_layout, higher_cc_precision
        self.bucket_cap_mb_all_gather = bucket_cap_mb_all_gather
        self.bucket_cap_mb_reduce_scatter = bucket_cap_mb_reduce_scatter
        self.use_grad_acc_hook, self.save_master_weights = use_grad_acc_hook, save_master_weights
        self._sharding_groups, self._grad_norm_groups = sharding_groups, grad_norm_groups
        self._main_grads, self._is_inited = MainGrads(), False

        # Until `init_zero`, this stands for a plain optimizer, so schedulers can attach to it.
        plain = build_optimizer(optimizer_class, params, self._arguments)
        self._plain: Optimizer | None = None
        Optimizer.__init__(self, [{"params": []}], plain.defaults)
        self._plain, self.param_groups = plain, plain.param_groups
        if not lazy_init:
            self.init_zero()

    def _not_started_message(self) -> str:
        return "With lazy_init=True, call init_zero() first, on every rank."

    @property
    def inited(self) -> bool:
        return self._is_inited

    def init_zero(self) -> None:
        """Collective over the whole job. Shard the parameters as they are now, with no state."""
        options, groups, lists = self._core_options(), self.param_groups, self._grad_norm_groups
        self._norm_group = None if lists is None else subgroup(lists, "grad_norm_groups")

        def build() -> Optimizer:
            self._check_parameters(parameters_of(self))
            self._plain, self._is_inited = None, False  # `Optimizer.__init__` adds an empty group
            return build_optimizer(self.optimizer_class, groups, self._arguments)

        super().__init__(build, **options)
        self._is_inited = True
        self._main_grads.close()
        self._watch(parameters_of(self))

    def _core_options(self) -> dict[str, Any]:
        options = dict(self._options)
        is_offloaded = options.get("offload_gradients")
        options.setdefault("reduce_in_step", options.get("stage") != 1 and not is_offloaded)
        options.setdefault(
            "master_weights", self.optimizer_dtype not in (torch.float16, torch.bfloat16)
        )
        caps = (self.bucket_cap_mb_all_gather, self.bucket_cap_mb_reduce_scatter)
        options.setdefault("bucket_cap_mb", min(filter(None, caps), default=None))
        if self.use_grad_acc_hook and is_offloaded:
            raise ValueError(
                "use_grad_acc_hook keeps full gradients on the device, and offload_gradients "
                "shards in host memory: pass only one."
            )
        if self.use_grad_acc_hook and not options["reduce_in_step"]:
            raise ValueError("use_grad_acc_hook needs stage=2 and reduce_in_step=True.")
        if self._sharding_groups is not None:
            if options.get("process_group") is not None:
                raise ValueError("sharding_groups and process_group set the same: pass only one.")
            options["process_group"] = subgroup(self._sharding_groups, "sharding_groups")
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
            self._main_grads.watch(params, self.optimizer_dtype, self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group. After `init_zero`, this is collective."""
        if self.inited:
            Optimizer([param_group], {})  # lists the parameters, in place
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
    def local_rank(self) -> int:
        """This rank's place in its sharding group."""
        return 0 if self.process_group is None else self.process_group.rank()

    @property
    def local_world_size(self) -> int:
        return 1 if self.process_group is None else self.process_group.size()

    @property
    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else 0

    @property
    def global_world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    @property
    def device(self) -> torch.device:
        return next((param.device for param in parameters_of(self)), self.join_device)

    def _run_phases(self, **kwargs: Any) -> None:
        controls, inner = Controls(self), self.base_optimizer
        # A subclass's own update steps the inner optimizer, and expects the core's checks.
        update = partial(ZeroRedundancyOptimizer._update_parameters, self)
        vars(inner)["step"] = lambda closure=None, **kwargs: update(**kwargs)
        try:
            self._reduce_gradients(**kwargs)
            if self._is_subclass and not controls.are_gradients_exposed:
                # The subclass averaged into `p.grad`, and the shards do not have the result yet.
                ZeroRedundancyOptimizer._reduce_gradients(self)
            if self.grad_clipping:
                self._clip_grad_norm(max_norm=self.max_norm)
            self._update_parameters(**kwargs)
        finally:
            del vars(inner)["step"]
            controls.hide_gradients()

    def _reduce_gradients(self, **kwargs: Any) -> None:
        Controls(self).hide_gradients()
        with self._main_grads.as_grads():
            super()._reduce_gradients(**kwargs)
            if self._is_subclass:  # only a subclass needs this pass over the gradients
                Controls(self).expose_gradients()

    def _calc_grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm over the sharding group, and then over `grad_norm_groups`."""
        with self._main_grads.as_grads():
            norm = Controls(self).norm(norm_type)
        if self._norm_group is None:
            return norm
        # The norm spans the meshes of DTensors already, so their ranks have the same.
        spanned = set(Controls(self).global_ranks())
        copies = len(spanned.intersection(dist.get_process_group_ranks(self._norm_group)))
        return combine_norms(norm, float(norm_type), self._norm_group, max(copies, 1))

    @property
    def _grad_norm(self) -> Tensor | None:
        return self.grad_norm

    @_grad_norm.setter
    def _grad_norm(self, norm: Tensor) -> None:
        """Where torch_xla's subclasses put the norm for `grad_norm` to show."""
        Controls(self).set_grad_norm(norm)

    def _clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor | None:
        self.clip_grad_norm(max_norm, norm_type)
        return None

    @torch.no_grad()
    def clip_grad_norm(self, max_norm: float | None, norm_type: float | str = 2.0) -> Tensor:
        """Collective. Returns the norm before clipping, which spans `grad_norm_groups` too."""
        limit = Options(max_grad_norm=None if max_norm is None else float(max_norm)).max_grad_norm
        norm = self._grad_norm = self._calc_grad_norm(float(norm_type))
        if limit:
            with self._main_grads.as_grads():
                Controls(self).scale((limit / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _update_parameters(self, **kwargs: Any) -> None:
        with self._main_grads.as_grads():
            super()._update_parameters(**kwargs)

    def allgather_weights_and_update_full_parameter(self, sharding_scheme: Any = None) -> None:
        """Collective. Put `base_optimizer`'s pieces, from all ranks, into the model."""
        Controls(self).gather_weights(sharding_scheme)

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
        return {number: param.shape for number, param in enumerate(parameters_of(self))}

    def _export_state(self) -> dict[str, Any]:
        """This rank's state; or after a consolidation to this rank, the full state until a step."""
        if Controls(self).is_consolidated:
            return super()._export_state()
        saved = Controls(self).local_state_dict(self.save_master_weights)
        return {"state": {}, **{_KEYS[key]: value for key, value in saved.items()}}

    def _import_state(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's own state, or a full one in plain format. Every rank must call this."""
        if not self.inited:
            self.init_zero()
        if isinstance(state_dict, Mapping) and "base_state" in state_dict:
            renamed = {ours: state_dict[key] for ours, key in _KEYS.items() if key in state_dict}
            Controls(self).load_local_state_dict(renamed)
        else:
            super()._import_state(state_dict)
