"""What an adapter may do to a sharded optimizer, beyond what a user may."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._comm.topology import Scheme
from shardwise._grads.norms import check_order
from shardwise._grads.stages import ShardedInStep
from shardwise._optim import local_state, step
from shardwise._optim.optimizer import ShardedOptimizer
from shardwise._params.options import Options
from shardwise._utils import torch_private
from shardwise._utils.devices import wait_for

_CHECKPOINT = "Use state_dict(), or shardwise.save_checkpoint and load_checkpoint."


class Controls:
    """The controls of one sharded optimizer. Cheap to make, and with no state of their own."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer, self._engine = optimizer, optimizer._engine

    @property
    def options(self) -> Options:
        return replace(self._engine.options, module=self._engine.module)

    @property
    def is_closed(self) -> bool:
        """Also true once a newer optimizer has taken any of its parameters."""
        return self._engine.reducer.closed_because is not None

    def close(self) -> None:
        """As the optimizer's own `close`, but sharded weights stay so. It communicates nothing."""
        self._engine.close("was closed")
        self._engine.reducer.checks.finish()

    def decline_loss_scale(self) -> None:
        """Have `GradScaler` unscale before `step`, as it otherwise does not for `fused=True`."""
        self._engine.takes_loss_scale = False

    def replicas(self) -> int:
        """How many ranks have these same gradients. DDP may span more than the optimizer's."""
        return self._engine.replicas()

    def global_ranks(self) -> list[int]:
        """The ranks that `norm` spans: those of `process_group`, and of any DTensors' meshes."""
        return list(self._engine.group.global_ranks)

    def partition(self) -> list[set[Tensor]]:
        """For each rank, the parameters that it holds a piece of."""
        self._engine.refuse_with_dtensors("Listing each rank's parameters")
        parameters = self._engine.parameters
        parameters.refresh()
        layouts = [bucket.layout for bucket in parameters.buckets if not bucket.is_ignored]
        own = {parameters.params[index] for index in parameters.ignored}
        return [
            own
            | {
                parameters.params[piece.index]
                for each in layouts
                for piece in each.pieces(position)
            }
            for position in self._engine.router.positions
        ]

    def set_offload(self, offload_optimizer: bool, offload_parameters: bool) -> None:
        """Change these two options between steps, and move the tensors now. The host waits."""
        engine = self._engine
        with engine.working():
            engine.parameters.refresh()
            options = replace(engine.options, offload_optimizer=offload_optimizer)
            options = replace(options, offload_parameters=offload_parameters)
            if options != engine.options:
                engine.offload.switch(options)

    # Gradients.

    def offload_gradients(self) -> None:
        """Move the shards of the gradients to host memory, until their next use. The host waits."""
        with self._engine.working():
            wait_for(self._engine.parameters.device)
            self._engine.reducer.shards.free(may_be_read=True)

    def take_over_averaging(self, reduce_dtype: torch.dtype | None = None) -> None:
        """Move to stage 2, for a model wrapper that is built after the optimizer."""
        engine, reduce_dtype = self._engine, reduce_dtype or self.options.reduce_dtype
        engine.require_open()
        engine.parameters.options = replace(
            self.options, stage=3 if self.options.stage == 3 else 2, reduce_dtype=reduce_dtype
        )
        engine.choice.stage, engine.choice.is_decided = 2, False
        engine.reducer.remove_hooks()
        engine.reducer.add_hooks()

    def reduce(self) -> None:
        """Collective. Average what has accumulated inside `no_sync`."""
        step.reduce(self._engine)

    def average_in_place(self) -> None:
        """Collective. With `reduce_in_step`, make each `p.grad` the average, as DDP would."""
        with self._engine.working():
            if isinstance(gradients := self._engine.gradients(), ShardedInStep):
                gradients.average_in_place()

    def norm(self, norm_type: float | str = 2.0) -> Tensor:
        """Return the norm of all the averaged gradients, on their device. Collective.

        In a pipeline it is that of this optimizer's stages alone.
        """
        return step.clip(self._engine, None, check_order(norm_type), spans_stages=False)

    def set_grad_norm(self, norm: Tensor) -> None:
        """Set what the optimizer's `grad_norm` shows, after a clip of the adapter's own."""
        self._engine.grad_norm = norm

    def scale(self, factor: float | Tensor, in_update: bool = False) -> None:
        """Multiply all gradients; every rank passes the same. The host does not read a tensor.

        `in_update` leaves it to the update, which must come next. 16-bit gradients are widened by
        then, and do not underflow.
        """
        with self._engine.working():
            gradients = self._engine.gradients()
            (gradients.multiply_in_update if in_update else gradients.multiply)(factor)
            if self._engine.parameters.ignored:
                self._engine.ignored.multiply(factor, in_update)

    # A step of the adapter's own.

    def expose_gradients(self) -> None:
        """Collective, after the reduction. Give the parameters of `local_optimizer` their `.grad`.

        `norm`, `scale` and the update then see edits to those, until the update ends.
        """
        if self._engine.offload.is_on or self.options.stage == 3:
            raise RuntimeError(
                "The inner optimizer's pieces cannot be handed out between the phases of a step at "
                "stage 3, or while they are offloaded. Use stage 1 or 2 without offload, or edit "
                "the model's own p.grad before the step."
            )
        self._engine.refuse_with_dtensors("Handing out the inner optimizer's pieces")
        if self._engine.parameters.ignored:
            raise RuntimeError(
                "The inner optimizer's pieces cannot be handed out while it holds a parameter that "
                "is in _ddp_params_and_buffers_to_ignore. Give those a plain optimizer."
            )
        with self._engine.working():
            self._engine.parameters.refresh(rebind=True)
            for bucket in self._engine.parameters.buckets:
                bucket.absorb_outside_writes()
            self._engine.gradients().expose()
            self._engine.inner.follow_outer()

    @property
    def are_gradients_exposed(self) -> bool:
        return self._engine.gradients().exposed is not None

    def hide_gradients(self) -> None:
        self._engine.gradients().hide()

    def gather_weights(self, sharding_scheme: Scheme | None = None) -> None:
        """Collective. Put the parameters of every rank's `local_optimizer` into the model."""
        self._engine.scheme_factor(sharding_scheme)
        step.gather(self._engine)

    # State.

    @property
    def is_consolidated(self) -> bool:
        """Whether `consolidate_state_dict` has gathered to this rank since the last change."""
        return self._engine.state.consolidated is not None

    def join_state_dict(self) -> None:
        """Help ranks that call `state_dict()` now, without getting the state.

        If every rank makes one of the two calls, they gather with a collective, which is faster.
        """
        self._engine.full_state.join_gather()

    @torch.no_grad()
    def local_state_dict(self, with_weights: bool = False) -> dict[str, Any]:
        """This rank's pieces: `state`, `param_groups`, `shapes`, `shard_info` and any `weights`."""
        self._engine.refuse_with_dtensors("A state dict of one rank's pieces", _CHECKPOINT)
        return local_state.save(self._engine, with_weights)

    @torch.no_grad()
    def load_local_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Collective if it has `weights`, or pieces that are not cut like the present ones.

        Without `shard_info`, its pieces are equal blocks of rows, padded at the end.
        """
        self._engine.refuse_with_dtensors("A state dict of one rank's pieces", _CHECKPOINT)
        local_state.load(self._engine, saved)

    @torch.no_grad()
    def load_whole_state(
        self,
        params: Sequence[Tensor],
        read: Callable[[Tensor], Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
    ) -> None:
        """Replace all state, one parameter at a time. Every rank lists the same `params`.

        `read` gives one parameter's full state, with any master as "master_weight". It is called
        only for those that this rank holds a piece of. `groups` are the hyperparameters.
        """
        self._engine.state.load_full(params, read, groups, {}, {})

    def unshard(self) -> Optimizer:
        """A plain optimizer with no state, which shares the groups and takes over the hooks."""
        plain = torch_private.bare_copy(self._optimizer.local_optimizer)
        plain.param_groups, plain.state = self._optimizer.param_groups, defaultdict(dict)
        torch_private.move_optimizer_hooks(self._optimizer, plain)
        return plain
