"""The public optimizer. Its mutable state is in the engine, since frameworks wrap this object."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer

from shardwise._comm.group import GroupOrMesh, named
from shardwise._comm.sync import comparing
from shardwise._comm.topology import Scheme
from shardwise._grads.calls import Operation
from shardwise._grads.norms import check_order
from shardwise._optim import construction, step, supported
from shardwise._optim.engine import Engine
from shardwise._optim.join import ShardJoinHook
from shardwise._optim.memory import MemoryReport, measure_memory
from shardwise._optim.pieces import MASTER_KEY
from shardwise._optim.state import NoState, OuterState
from shardwise._optim.state_view import replace_state, view_of
from shardwise._optim.zero_grad import resolve_set_to_none
from shardwise._params.options import OPTION_NAMES, Stage, check_clip_limit
from shardwise._params.parameters import parameters_of
from shardwise._stage3.api import unshard_parameters
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.weight import weight_of
from shardwise._utils import listeners, torch_private
from shardwise._utils.devices import on_device
from shardwise._utils.dtensors import global_of, is_dtensor, local_of, placed_like
from shardwise._utils.messages import suggestion

_PHASES = ("_run_phases", "_reduce_gradients", "_clip_grad_norm", "_update_parameters")
_Self = TypeVar("_Self", bound="ShardedOptimizer")


class ShardedOptimizer(Optimizer, Joinable):
    """Runs `optimizer_class` with its state, and by stage more, split over the ranks.

    Construction is collective, and gives every rank rank 0's weights. With no process group, or
    one rank, nothing is sharded.

    Args:
        params: Parameters or groups, as for any torch optimizer.
        optimizer_class: The optimizer to run. `optimizer_kwargs` go to it.
        stage: 1 shards the state, and DDP or the user averages the gradients. 2 also shards the
            gradients, which the optimizer averages during backward. 3 also shards the weights of
            `module`. "auto" is 1 under DDP, else 2; or 3 for weights that are sharded already.
        process_group: The data-parallel ranks, each with batches of its own. By default, all. A
            `DeviceMesh` of two dimensions replicates along its first, and shards along its second.
        max_grad_norm: Clip to this global norm in each step. None and 0 clip nothing.
        sharding_scheme: Levels of groups, through which gradients are reduced first to last.
        master_weights: Update 16-bit parameters through float32 copies.
        bucket_cap_mb: The size of one message. By default 2 on a CPU, and 25 to 100 on a GPU.
        transport: "auto", "shared_memory", "point_to_point" or "native".
        reduce_dtype: The dtype in which gradients travel and are summed. By default their own, with
            the sum taken in that of the update.
        gather_dtype: A narrower dtype in which weights travel. Their owner keeps an exact master.
        reduce_in_step: At stage 2, leave `p.grad` an ordinary local tensor and average in `step`.
        module: The model. Without DDP, every rank gets rank 0's values of all of it. If it is not
            given it is found, and must be equal already. Stage 3 and `overlap_gather` need it.
        offload_optimizer: Keep the state and the masters in host memory.
        offload_parameters: At stage 3, keep the shards of the weights in host memory.
        shard_group_size: Shard within each group of that many ranks, and replicate across them.
        overlap_gather: `step` returns before the new weights have arrived, and whatever uses one
            waits for it. By default, on an accelerator if `module` is given.
        broadcast_buffers: Without DDP, keep the model's buffers equal to rank 0's, as DDP does.
        offload_gradients: At stages 2 and 3, keep the shards of the gradients in host memory.
        reshard_after_forward: At stage 3, free each block after its forward pass. False keeps it
            for backward, which saves one gather of two.
    """

    # Whether `state` holds this rank's pieces, as in the classes that some adapters stand in for.
    _has_local_state = False

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[Optimizer],
        *,
        stage: Stage = "auto",
        process_group: GroupOrMesh = None,
        max_grad_norm: float | None = None,
        sharding_scheme: Scheme | None = None,
        master_weights: bool = True,
        bucket_cap_mb: float | None = None,
        transport: str = "auto",
        reduce_dtype: torch.dtype | None = None,
        gather_dtype: torch.dtype | None = None,
        reduce_in_step: bool = False,
        module: nn.Module | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        shard_group_size: int | None = None,
        overlap_gather: bool | None = None,
        broadcast_buffers: bool = True,
        offload_gradients: bool = False,
        reshard_after_forward: bool = True,
        **optimizer_kwargs: Any,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name in OPTION_NAMES}

        def build() -> Optimizer:
            supported.check_is_optimizer_class(optimizer_class)
            supported.check_class_can_be_sharded(optimizer_class)
            return supported.build_optimizer(optimizer_class, params, optimizer_kwargs)

        self._start(build, settings)

    @classmethod
    def from_optimizer(cls: type[_Self], optimizer: Optimizer, **options: Any) -> _Self:
        """`shard_optimizer`, for subclasses. It does not run the subclass's `__init__`."""

        def build() -> Optimizer:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"shard_optimizer needs a built torch optimizer, not {optimizer!r}. For a "
                    "class, use ShardedOptimizer(params, optimizer_class)."
                )
            if vars(optimizer).get("_sharded_as"):
                raise ValueError("This optimizer has been given to shard_optimizer already.")
            for name in options.keys() - set(OPTION_NAMES):
                raise TypeError(
                    f"shard_optimizer has no option {name!r}.{suggestion(name, OPTION_NAMES)}"
                )
            return optimizer

        self = cls.__new__(cls)
        self._start(build, {name: options[name] for name in OPTION_NAMES if name in options})
        self._engine.plain = optimizer
        torch_private.move_optimizer_hooks(optimizer, self)
        _retire(optimizer, self)
        return self

    def _start(self, build: Callable[[], Optimizer], settings: Mapping[str, Any]) -> None:
        with named("Building the sharded optimizer"):
            agreement = construction.agree_on_optimizer(build, settings)
            built, options, group = agreement.built, agreement.options, agreement.group
            Optimizer.__init__(self, [{"params": []}], built.defaults)
            Joinable.__init__(self)
            self.state = OuterState(NoState)
            # The very same dictionaries: a scheduler on `built` then goes on working.
            self.param_groups = built.param_groups
            with on_device(group.device):
                engine = Engine(self, *agreement)
        # The engine holds it only weakly.
        self._engine, self._given_module = engine, options.module
        weakref.finalize(self, engine.drop).atexit = False
        engine.state.take_over(built)

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """The state by parameter, with full shapes. `local_optimizer.state` has the pieces."""
        if "state" not in vars(self):  # a framework's wrapper, whose `__getattr__` takes over
            raise AttributeError("state")
        engine = vars(self).get("_engine")
        if engine is None:
            state = vars(self)["state"]
        elif self._has_local_state or engine.group.size == 1:
            state = engine.state.pieces_for_script()
        else:
            state = view_of(engine.unsharded)
        return cast(defaultdict[Tensor, Any], state)

    @state.setter
    def state(self, value: defaultdict[Tensor, Any]) -> None:
        engine = vars(self).get("_engine")
        if engine is not None and not (self._has_local_state or engine.group.size == 1):
            replace_state(engine.unsharded, value)
            return
        if engine is not None:
            engine.state.pieces_for_script()
        vars(self)["state"] = value

    @property
    def stage(self) -> Stage:
        """1, 2 or 3; "auto" until the first backward pass decides, and always on one rank."""
        return self._engine.choice.shown

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self._engine.data_parallel.process_group

    @property
    def local_optimizer(self) -> Optimizer:
        """The instance of `optimizer_class` that steps this rank's pieces."""
        self._engine.parameters.refresh()
        self._engine.state.pieces_for_script()
        return self._engine.inner.follow_outer()

    @property
    def grad_norm(self) -> Tensor | None:
        """The global norm before the last `max_grad_norm` or `clip_grad_norm` clipping."""
        return self._engine.grad_norm

    @torch_private.never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Collective. Keywords other than `sharding_scheme` go to the inner optimizer's `step`."""
        self._engine.require_open()
        if closure is not None and not callable(closure):  # only the inner class knows its meaning
            closure, kwargs = None, {"closure": closure, **kwargs}
        with torch.enable_grad():
            loss = None if closure is None else closure()
        had_stepped = self._engine.steps
        with torch.no_grad():
            self._run_phases(**kwargs)
        if self._engine.steps and not had_stepped:
            listeners.announce(self)
        if self._engine.plain is not None:
            torch_private.mark_stepped(self._engine.plain)
        return loss

    def _run_phases(self, **kwargs: Any) -> None:
        """`step` after its closure."""
        self._reduce_gradients(**kwargs)
        if limit := self._engine.options.max_grad_norm:
            self._clip_grad_norm(limit)
        self._update_parameters(**kwargs)

    def _reduce_gradients(self, **kwargs: Any) -> None:
        """The first phase of `step`: average whatever backward has not averaged yet."""
        step.reduce(self._engine, kwargs.get("sharding_scheme"), vars(self).get("grad_scale"))

    def _clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor | None:
        """The second phase of `step`, run if `max_grad_norm` is set."""
        return self.clip_grad_norm(max_norm, norm_type)

    def _update_parameters(self, **kwargs: Any) -> None:
        """The last phase of `step`: update this rank's pieces, and gather everyone's."""
        self._engine.scheme_factor(kwargs.pop("sharding_scheme", None))
        step.update(self._engine, kwargs, vars(self).get("found_inf"))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler then sets `grad_scale` and `found_inf`, and does not wait for the device."""
        # A subclass's own phases expect unscaled gradients, and no call after an overflow.
        return self._engine.takes_loss_scale and all(
            inspect.unwrap(getattr(type(self), name))
            is inspect.unwrap(vars(ShardedOptimizer)[name])
            for name in ("step", *_PHASES)
        )

    @torch_private.never_compiled
    def zero_grad(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        """Drop the gradients, or with `set_to_none=False` make them zero. Takes both spellings."""
        params = parameters_of(self)
        if resolve_set_to_none(set_to_none, set_grads_to_None):
            with torch_private.without_torch_function():
                for param in params:
                    param.grad = None
        else:
            has_mesh = self._engine.parameters.mesh is not None
            for param in params:
                if param.grad is not None and param.grad.requires_grad:
                    param.grad = param.grad.detach()
            if grads := [param.grad for param in params if param.grad is not None]:
                torch_private.foreach_zero_(list(map(local_of, grads)) if has_mesh else grads)
        self._engine.sharded.forget()

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside only accumulate; the next one outside, or `step`, averages.

        Full gradients are kept meanwhile. Under DDP, use DDP's `no_sync`.
        """
        return self._engine.reducer.no_sync()

    @torch_private.never_compiled
    def clip_grad_norm(self, max_norm: float | None, norm_type: float | str = 2.0) -> Tensor:
        """Collective. Returns the global norm before clipping. None and 0 clip nothing."""
        limit = float(max_norm) if isinstance(max_norm, Tensor) else max_norm
        check_clip_limit(limit)
        norm = self._engine.grad_norm = step.clip(self._engine, limit, check_order(norm_type))
        return norm

    def full_grad(self, param: Tensor) -> Tensor | None:
        """A copy of the averaged gradient as an ordinary tensor, if there is one."""
        with self._engine.working():
            self._engine.reducer.checks.finish()
            index = self._engine.parameters.index(param)
            if index in self._engine.parameters.ignored:
                return None if param.grad is None else param.grad.clone()
            if not is_dtensor(param):
                return self._engine.gradients().full_grad(index)
            with self._engine.rare_collective("full_grad of a DTensor"):
                local = self._engine.gradients().full_grad(index)
                return None if local is None else global_of(placed_like(param, local))

    def set_full_grad(self, param: Tensor, value: Tensor) -> None:
        """Collective. Replace the averaged gradient; every rank passes the same value."""
        index = self._engine.parameters.index(param)
        if value.shape != param.shape:
            raise ValueError(
                f"The gradient has shape {tuple(value.shape)}, but its parameter has shape "
                f"{tuple(param.shape)}."
            )
        with self._engine.working():
            if index in self._engine.parameters.ignored:
                param.grad = torch.empty_like(param).copy_(value)
            else:
                self._engine.gradients().set_full_grad(index, value)

    def full_state(self, param: Tensor) -> dict[str, Any]:
        """A CPU copy of one parameter's full state."""
        index = self._engine.parameters.index(param)
        return self._engine.full_state.read(index).get(index, {})

    @torch.no_grad()
    def set_full_state(self, param: Tensor, key: str, value: Tensor) -> None:
        """Overwrite one entry of a parameter's state; every rank passes the same value."""
        if key == MASTER_KEY:
            self.set_full_weight(param, value)
        elif (index := self._engine.parameters.index(param)) in self._engine.parameters.ignored:
            self._engine.state.pieces_for_script()[param][key].copy_(value)
        else:
            self._engine.unsharded.overwrite(index, key, value)

    def full_weight(self, param: Tensor) -> Tensor:
        """A copy of the parameter in the precision of its master, if it has one."""
        parameters = self._engine.parameters
        parameters.refresh()
        index = parameters.index(param)
        has_master = index in parameters.slots and parameters.bucket(index).master is not None
        if has_master and (master := self.full_state(param).get(MASTER_KEY)) is not None:
            return torch.as_tensor(master, device=param.device)
        if is_dtensor(param):
            with self._engine.rare_collective("full_weight of a DTensor"):
                param = global_of(param)
        return param.detach().to(parameters.update_dtype(index), copy=True)

    @torch.no_grad()
    def set_full_weight(self, param: Tensor, value: Tensor) -> None:
        """Overwrite a parameter and its master; every rank passes the same value."""
        self._engine.state.assign_weight(param, global_of(value))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective. Every rank gets rank 0's values of the new parameters."""
        if not hasattr(self, "_engine"):  # Optimizer.__init__ insists on a group
            return
        engine = self._engine
        with engine.working(), named("add_param_group"):
            engine.sync_ranks(Operation.ADD_GROUP)
            plain = engine.inner.optimizer
            models = engine.models() if engine.module is None else [engine.module]
            has_mesh = engine.parameters.mesh is not None
            group, holders = construction.agree_on_group(
                plain, self.param_groups, param_group, engine.group, models, has_mesh
            )
            self.param_groups.append(group)
            try:
                engine.adopt(group["params"], holders)
            except ValueError:
                if not any(id(param) in engine.parameters.index_of for param in group["params"]):
                    self.param_groups.pop()
                raise
            engine.reducer.refresh()

    def consolidate_state_dict(
        self, to: int | None = None, *, recipient_rank: int | None = None
    ) -> None:
        """Collective. Gather the state to the CPU of rank `to` (0 by default; -1 is every rank)."""
        if None not in (to, recipient_rank) and to != recipient_rank:
            raise ValueError(
                f"consolidate_state_dict got to={to} and recipient_rank={recipient_rank}. These "
                "are two spellings of one option: pass only one."
            )
        rank, size = to if to is not None else recipient_rank or 0, self._engine.group.size
        if not -1 <= rank < size:
            raise ValueError(f"Cannot consolidate to rank {rank}: the group has {size} ranks.")
        with self._engine.rare_collective("consolidate_state_dict"):
            with comparing(self._engine.group, "recipients or steps") as facts:
                self._engine.full_state.require_fully_updated()
                facts += f"to={rank}", f"{self._engine.steps} steps"
            self._engine.full_state.consolidate(None if rank == -1 else rank)

    @torch_private.never_compiled
    def state_dict(self) -> dict[str, Any]:
        """Plain torch format, on any rank. It is faster after `consolidate_state_dict`."""
        for hook in torch_private.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        with torch.no_grad():
            saved = self._export_state()
        for hook in torch_private.optimizer_hooks(self, "state_dict_post"):
            saved = hook(self, saved) or saved
        return saved

    @torch_private.never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this rank's pieces of a state in plain torch format. Every rank loads the same."""
        for hook in torch_private.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        with torch.no_grad():
            self._import_state(state_dict)
        for hook in torch_private.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def _export_state(self) -> dict[str, Any]:
        """`state_dict` between its hooks."""
        return self._engine.full_state.plain()

    def _import_state(self, state_dict: dict[str, Any]) -> None:
        """`load_state_dict` between its hooks."""
        self._engine.state.load(state_dict)

    def memory_report(self) -> MemoryReport:
        """This rank's bytes, beside the unsharded figures. State appears with the first step."""
        return measure_memory(self._engine)

    def close(self) -> None:
        """Remove the hooks and the sharded gradients. The model goes on as a plain one.

        At stage 3 its weights are unsharded again, once no other open optimizer trains any of them.
        """
        self._engine.close("was closed")
        for model in self._engine.models():
            if not any(is_sharded(p) and weight_of(p).is_trained for p in model.parameters()):
                unshard_parameters(model)
        self._engine.reducer.checks.finish()

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return ShardJoinHook(self, self._engine, kwargs.get("divide_by_initial_world_size", True))

    @property
    def join_device(self) -> torch.device:
        return self._engine.router.device

    @property
    def join_process_group(self) -> Any:
        return self._engine.group.process_group

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A sharded optimizer cannot be pickled or copied: it holds only this rank's pieces. "
            "Save state_dict(), or use shardwise.save_checkpoint."
        )


def shard_optimizer(optimizer: Optimizer, **options: Any) -> ShardedOptimizer:
    """Shard a built optimizer, keeping its state, hooks and schedulers. Collective.

    `options` are `ShardedOptimizer`'s. Use the result from here on.
    """
    return ShardedOptimizer.from_optimizer(optimizer, **options)


def _retire(plain: Optimizer, successor: ShardedOptimizer) -> None:
    """Make the plain optimizer raise.

    Its state has moved, so it would train or save the wrong thing.
    """

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "This optimizer was given to shard_optimizer, which took its state. Use the optimizer "
            "that shard_optimizer returned."
        )

    torch_private.disable_step(plain, refuse)
    vars(plain).update(state_dict=refuse, load_state_dict=refuse, _sharded_as=type(successor))
