"""One optimizer's parts, put together. `step.py` drives them."""

import math
import warnings
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._comm.group import Group, named
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.router import Router
from shardwise._comm.store_barrier import store_barrier
from shardwise._comm.sync import comparing, describe, sync_ranks
from shardwise._comm.topology import Level, Scheme, position_of, read_scheme, read_shard_groups
from shardwise._grads.calls import Call, Operation
from shardwise._grads.coordinator import Coordinator, coordinator_for
from shardwise._grads.ignored import IgnoredGradients
from shardwise._grads.reducer import Reducer
from shardwise._grads.replica import Replica, follow_optimizers, restore_own_values
from shardwise._grads.schedules import reduce_once_a_step
from shardwise._grads.stage_choice import StageChoice, find_ddp
from shardwise._grads.stages import Gradients, ReplicatedGradients, ShardedGradients, ShardedInStep
from shardwise._optim.inner import InnerOptimizer
from shardwise._optim.offload import Offload
from shardwise._optim.overlap import Overlap
from shardwise._optim.state import ShardedState
from shardwise._optim.state_dict import FullState
from shardwise._optim.supported import is_elementwise
from shardwise._optim.trial import is_stock, lease_collective_guard
from shardwise._optim.unsharded_state import UnshardedState
from shardwise._params.mesh import Mesh
from shardwise._params.models import Holders
from shardwise._params.options import Options
from shardwise._params.parameters import Parameters, listed
from shardwise._stage3 import api
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.store import sharded_models, stores_of
from shardwise._utils import overrides
from shardwise._utils.devices import CPU, on_device, wait_for
from shardwise._utils.strides import memory_order

live_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    """All of one optimizer's mutable state.

    It is apart from `ShardedOptimizer` because frameworks subclass that at run time and forward
    only its reads. Nothing in here refers strongly to the optimizer or its model, so dropping the
    optimizer closes it.
    """

    def __init__(
        self,
        outer: Optimizer,
        built: Optimizer,
        options: Options,
        group: Group,
        holders: Holders,
        with_neighbours: bool,
        has_mesh: bool,
    ) -> None:
        """Build the parts. Collective, once the ranks have agreed that they build the same."""
        params, _ = listed(built.param_groups)
        # Weakly: a model may hold its optimizer, which this would then keep from being dropped.
        self._module = None if options.module is None else weakref.ref(options.module)
        options = replace(options, module=None)
        self.group, self._levels = group, read_scheme(options.sharding_scheme, group)
        self.coordinator = coordinator_for(group) if group.size > 1 else Coordinator(group)
        device = group.device or CPU
        transports = self.coordinator.transports
        shard_groups = read_shard_groups(options.process_group, options.shard_group_size, group)
        self.router = Router(
            self._levels, group, transports, options.transport, device, shard_groups
        )
        sliced = is_elementwise(type(built))
        # The ranks of `process_group`. With DTensors, `group` also has those of their meshes.
        self.data_parallel = Group.resolve(options.process_group)
        mesh = Mesh(group, self.data_parallel, self.router) if has_mesh else None
        self.parameters = Parameters(outer, options, self.router, group, sliced, mesh)
        self.gathers_dtensors = has_mesh and not sliced
        self.choice = StageChoice(self.parameters)
        self.replica = Replica(self.parameters)
        try:
            self.adopt(params, holders)
        except BaseException:
            self.replica.close()
            raise

        self.reducer = Reducer(
            self.parameters, self.router, self.choice, self.replica, self.coordinator
        )
        self._replicated = ReplicatedGradients(self.reducer, self.coordinator)
        sharded = ShardedInStep if options.reduce_in_step else ShardedGradients
        self.sharded = sharded(self.reducer, self.coordinator)
        self.ignored = IgnoredGradients(self.parameters, group)
        self.inner = InnerOptimizer(built, self.parameters, group.size > 1, with_neighbours)
        self.offload = Offload(self.parameters, self.inner)
        self.state = ShardedState(
            self.parameters, self.inner, self.offload, group, self.reducer.checks
        )
        self.reducer.state_changes = self.state.changes
        self.full_state = FullState(self.state, self.parameters, self.inner, group, self.router)
        self.unsharded = UnshardedState(self.state, self.full_state, self.parameters, self.inner)

        self.overlap = Overlap(self.parameters, self._fail_last_step)

        is_guarded = group.size > 1 and not is_stock(type(built))
        self._collective_guard = lease_collective_guard(built) if is_guarded else None
        self.steps = 0
        self.grad_norm: Tensor | None = None
        # Whether GradScaler leaves unscaling and skipping to `step`, as it does for fused kernels.
        self.takes_loss_scale = self.inner.is_fused_by_user and not options.reduce_in_step
        # What `shard_optimizer` was given; its schedulers still look at it.
        self.plain: Optimizer | None = None
        # Weakly, since Join skips its last hook when it is disabled or left by an exception.
        self.joins: weakref.WeakSet[object] = weakref.WeakSet()
        self._fitting_schemes: set[tuple[Level, ...]] = set()
        self.coordinator.register(self.reducer)
        self.reducer.refresh()
        if not params:
            self.reducer.add_hooks()
        live_engines.add(self)

    @property
    def options(self) -> Options:
        return self.parameters.options

    @property
    def module(self) -> nn.Module | None:
        return None if self._module is None else self._module()

    def adopt(self, params: list[Tensor], holders: Holders) -> None:
        """Take on parameters that have just entered the groups, and their models. Collective."""
        models, mesh = holders.agree(), self.parameters.mesh
        with comparing(self.group, "models") as facts:
            self.parameters.pipeline.find(params)
            is_copied = self.choice.stage != 1 and not holders.is_under_ddp
            rest = self.replica.add(models, is_copied, params)
            facts += (f"{name}: {describe(tensor)}" for name, tensor in rest.items())
        if mesh is not None:
            everyone, labels = listed(self.parameters.param_groups)
            mesh.add(dict(zip(labels, everyone, strict=True)), models)
        for other in list(live_engines):
            if other is not self and any(id(p) in other.parameters.index_of for p in params):
                other.close("was replaced by a newer optimizer on the same parameters")
        restore_own_values(params)
        options, store = self.options, None
        if options.stage == 3 and self.module is not None:
            store = api.take_module(self.module, options, ignored=models.ignored)
        if options.stage == 3:
            api.require_placed_as(options, params)
        elif any(map(is_sharded, params)):
            raise ValueError("Sharded parameters need an optimizer at stage 3.")
        self.parameters.refresh()
        self.parameters.ignored.update(
            self.parameters.index(p) for p in params if p in models.ignored
        )
        self.parameters.place(self.parameters.index(p) for p in params if p.requires_grad)
        self.parameters.place_ignored()
        follow_optimizers()
        stores = [store] if store else stores_of(params)
        for each in stores:
            each.blocks.keeps_for_backward |= not options.reshard_after_forward
            each.pass_listeners.add(self.coordinator)
            each.arrange()
            each.wait_for_copies()
        # Permuted, so that a tensor in another memory format needs no packed copy.
        shared = (p for p in params if not (is_sharded(p) or p in models.ignored))
        if mesh is not None:
            shared = (param for param in shared if id(param) not in mesh.distributions)
            mesh.make_equal(params, models if is_copied else None)
        broadcast_tensors(self.group, [p.data.permute(memory_order(p)) for p in shared], source=0)
        self.replica.copy_from_rank_0(rest.values(), self.group)
        reduces = options.stage != 1 and not holders.is_under_ddp and options.reduce_dtype is None
        equal = (each for each in self.parameters.buckets if isinstance(each.bounds, range))
        narrow = (bucket for bucket in equal if reduces and bucket.dtype != bucket.update_dtype)
        for router in dict.fromkeys(bucket.router for bucket in narrow):
            router.expect_narrow_gradients()
        wait_for(self.parameters.device if options.offload_optimizer else None)
        for bucket in self.parameters.buckets:
            bucket.absorb_outside_writes()

    def close(self, reason: str) -> None:
        live_engines.discard(self)
        self.coordinator.close(self.reducer, reason)
        follow_optimizers()
        for shard in self.parameters.weight_shards:
            shard.is_trained = False
        self._collective_guard = None
        self.overlap.close(self.parameters.buckets)
        overrides.restore_torch()

    def _fail_last_step(self, error: Exception) -> None:
        with self.state.partly_updated_until_done("step"), self.exchanging(Operation.STEP):
            raise error

    def models(self) -> list[nn.Module]:
        """Return the models whose weights it has sharded, or has taken over."""
        if self.options.stage == 3 and self.module is not None:
            return [self.module]
        return sharded_models(self.parameters.params)

    def drop(self) -> None:
        """Clean up after a collected optimizer.

        Other ranks may read its pieces until they drop theirs.
        """
        live_engines.discard(self)
        self.coordinator.drop(self.reducer)
        for shard in self.parameters.weight_shards:
            shard.is_orphan = True
        self.reducer.source.release()
        self.state.source.release()

    def overlaps_gather(self) -> bool:
        """Tell whether `step` leaves its gathers in flight.

        By default not on a CPU, where the cores that compute would do the gather too.
        """
        is_asked, router = self.options.overlap_gather, self.router
        can_be = self.module is not None and self.options.stage != 3 and bool(router.transports)
        can_be &= self.parameters.mesh is None
        return can_be and (router.device.type != "cpu" if is_asked is None else is_asked)

    def replicas(self) -> int:
        """Return how many ranks have these same gradients.

        DDP may span more than the optimizer's.
        """
        sizes = (dist.get_world_size(ddp.process_group) for ddp in find_ddp(self.parameters))
        return max([self.group.size, *sizes])

    def other_stages(self) -> Group | None:
        """Return the group that joins this rank to the other stages of its pipeline, if any."""
        pipeline = self.parameters.pipeline
        # Looking walks the heap, so it is done ever more rarely.
        if pipeline.is_possible and self.steps.bit_count() <= 1:
            pipeline.find()
        return pipeline.group

    def refuse_with_dtensors(self, what: str, fix: str = "Use shardwise.ShardedOptimizer.") -> None:
        if self.parameters.mesh is not None:
            raise ValueError(f"{what} does not work in a model with DTensors. {fix}")

    def before_first_step(self) -> None:
        """See to what only shows once the script has built everything and run a backward pass.

        Collective with DTensors, after the step's sync point.
        """
        has_mesh = self.parameters.mesh is not None
        if has_mesh and self.reducer.stands_in_for_ddp and self.data_parallel.size > 1:
            with comparing(self.group, "models"):
                self.replica.require_dtensors_held()
        ranks = dist.get_world_size() if dist.is_initialized() and self.group.process_group else 1
        if (stages := self.other_stages()) is not None:
            reduce_once_a_step(self.reducer)
        known = self.group.size * (1 if stages is None else stages.size)
        if known < ranks and self.replicas() == self.group.size:
            warnings.warn(
                f"This optimizer's process_group has {self.data_parallel.size} of the job's "
                f"{ranks} ranks, and nothing that it knows of averages gradients with the others. "
                "That is right if they hold other parts of the model, or if the script averages. "
                "Copies of one model would drift apart: leave process_group out, or use "
                "DistributedDataParallel over all of them.",
                stacklevel=2,
            )

    def require_open(self) -> None:
        if reason := self.reducer.closed_because:
            raise RuntimeError(f"This optimizer {reason}, and cannot be used any more.")

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surround a call that touches tensors: no autograd, and on the parameters' device."""
        self.require_open()
        with torch.no_grad(), on_device(self.parameters.device):
            yield

    def gradients(self) -> Gradients:
        """Return the gradients of the stage in force. Asking decides "auto"."""
        if self.group.size > 1 and self.choice.decide() == 2:
            return self.sharded
        self.reducer.remove_hooks()
        self.parameters.follow_groups()
        return self._replicated

    def sync_ranks(self, operation: Operation, argument: float = 0.0) -> None:
        if self.group.size > 1:
            self.coordinator.sync_ranks(Call(operation, self.reducer.optimizer_id, argument))

    def exchanging(self, operation: Operation) -> AbstractContextManager[None]:
        return self.coordinator.exchanging(operation) if self.group.size > 1 else nullcontext()

    @contextmanager
    def rare_collective(self, operation: str) -> Iterator[None]:
        """Surround a call that scripts tend to make on rank 0 alone.

        It works after `close`, too.
        """
        store_barrier(self.group, operation)
        with named(operation), torch.no_grad(), on_device(self.parameters.device):
            yield

    def scheme_factor(self, scheme: Scheme | None) -> float:
        """Return how a scheme given to `step` scales the gradients, beside the constructor's."""
        levels = self._levels if scheme is None else read_scheme(scheme, self.group)
        if scheme is not None and self.group.size > 1 and levels not in self._fitting_schemes:
            self._require_same_shards(levels)
        factor = math.prod(level.scale_factor for level in levels)
        is_applied = self.group.size > 1 and self.choice.stage != 1
        return factor / self.router.scale_factor if is_applied else factor

    def _require_same_shards(self, levels: tuple[Level, ...]) -> None:
        """Raise if a new scheme would give any rank another shard than it holds. Collective."""
        self.sync_ranks(Operation.SCHEME)
        rank, members = self.group.rank, [level.ranks for level in levels]
        differs = position_of(self.group.global_ranks[rank], members) != self.router.positions[rank]
        with self.exchanging(Operation.SCHEME):
            sync_point = sync_ranks(self.group, Operation.SCHEME.value, differs=differs)
        if sync_point.highest("differs"):
            raise ValueError(
                "This sharding_scheme does not fit the shards: it would give ranks other shards "
                "than they hold. Give the scheme to the constructor."
            )
        self._fitting_schemes.add(levels)
