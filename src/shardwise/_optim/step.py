"""A step, top to bottom: reduce, clip, update, gather.

The host only queues work here. Norms, the clip factor and the overflow flag stay on the device, and
what the ranks must tell one another goes over the control channel.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.sync import SyncPoint, broadcast_object
from shardwise._comm.topology import Scheme
from shardwise._grads.calls import Operation
from shardwise._grads.consistency import (
    DEVICE_HYPERPARAMETERS,
    SCALED_DIFFERENTLY,
    device_hyperparameters,
    read_hyperparameters,
    write_hyperparameters,
)
from shardwise._grads.full_grad import CLIPPED_APART
from shardwise._grads.norms import clip_factor, combine_norms
from shardwise._optim.engine import Engine
from shardwise._optim.mesh_step import global_pieces
from shardwise._params.buckets import Bucket, round_masters_into_weights
from shardwise._utils.torch_private import profiler_label


def reduce(engine: Engine, scheme: Scheme | None = None, loss_scale: Tensor | None = None) -> None:
    """Finish averaging the gradients. As a rule backward has done it, through DDP or our hooks."""
    with engine.working(), profiler_label("shardwise.reduce"):
        gradients, factor = engine.gradients(), engine.scheme_factor(scheme)
        gradients.reduce()
        if loss_scale is not None:
            gradients.multiply(factor / loss_scale)
            if engine.parameters.ignored:
                engine.ignored.multiply(1 / loss_scale)
        elif factor != 1:
            gradients.multiply(factor)


def clip(engine: Engine, max_norm: float | None, order: float, spans_stages: bool = True) -> Tensor:
    """Scale all gradients to a global norm of at most `max_norm`, and return the norm before."""
    with engine.working(), profiler_label("shardwise.clip"):
        gradients = engine.gradients()
        norm = gradients.norm(order)
        if engine.parameters.ignored:
            engine.sync_ranks(Operation.OWN_NORM, order)
            norm = engine.ignored.add_to_norm(norm, order)
        if spans_stages and (stages := engine.other_stages()) is not None:
            norm = combine_norms(norm, order, stages)
        norm = norm.to(engine.parameters.real_dtype)
        if max_norm and max_norm != float("inf"):
            gradients.multiply(factor := clip_factor(max_norm, norm))
            if engine.parameters.ignored:
                engine.ignored.multiply(factor)
        return norm


def update(engine: Engine, kwargs: Mapping[str, Any], found_inf: Tensor | None = None) -> None:
    """Check that all ranks make the same step, and make it. A loss scaler's flag may cancel it."""
    with engine.working():
        if engine.unsharded.needs_care:
            engine.unsharded.before_step()
        sync_point = engine.gradients().sync_for_update(skips=found_inf is not None)
        if not engine.steps:
            engine.before_first_step()
        with engine.exchanging(Operation.STEP):
            update_and_gather(engine, sync_point, kwargs, found_inf)


def update_and_gather(
    engine: Engine,
    sync_point: SyncPoint | None,
    kwargs: Mapping[str, Any],
    found_inf: Tensor | None,
) -> None:
    """Update this rank's pieces and all-gather the weights, once the ranks have agreed to step.

    Buckets go in forward order, a few at a time, so some weights travel while the next are updated.
    A rank that has run out of inputs in Join does this too.
    """
    parameters, inner, gradients = engine.parameters, engine.inner, engine.gradients()
    if sync_point is not None:
        found_inf = _agree_on_update(engine, sync_point, found_inf)
    with inner.unsharded_neighbours():
        parameters.commit_weight_writes()
        overlap = engine.overlap if engine.overlaps_gather() else None
        last_awaited = overlap.begin_step(parameters, engine.module) if overlap else 0
        with ExitStack() as stack:
            stepped = list(stack.enter_context(gradients.updating(sync_point)))
            if parameters.ignored:
                stepped += engine.ignored.present()
                stack.callback(engine.ignored.end_step)
            stack.enter_context(parameters.changing_weights(stepped))
            stack.enter_context(engine.state.changing())
            stack.enter_context(engine.state.partly_updated_until_done("step"))
            stack.callback(gradients.hide)
            engine.state.mark_stepped()
            engine.steps += 1

            batches = inner.begin_step({parameters.bucket_of[index] for index in stepped}, kwargs)
            if engine.offload.is_on or engine.gathers_dtensors:
                chunks = [chunk for numbers in batches for chunk in _chunks(engine, numbers)]
                if engine.offload.is_on:
                    stack.enter_context(engine.offload.streaming(chunks))
                stack.enter_context(inner.calls(len(chunks)))
            for numbers in batches:
                _update(engine, numbers, kwargs, found_inf)
                gathered = parameters.sharded_among(numbers)
                if overlap:
                    overlap.start(engine.router, gathered, parameters.buckets)
                else:
                    _start_gathers(gathered, parameters.buckets)
            if not overlap:
                with profiler_label("shardwise.gather"):
                    engine.router.finish()
        if overlap:
            overlap.end_step(last_awaited)


def _update(
    engine: Engine, numbers: list[int], kwargs: Mapping[str, Any], found_inf: Tensor | None
) -> None:
    """Step this rank's pieces of these buckets. Offloaded ones visit the device in chunks."""
    buckets, inner, gradients = engine.parameters.buckets, engine.inner, engine.gradients()
    offload = engine.offload if engine.offload.is_on else None
    scale = gradients.take_scale(numbers) if inner.can_scale and found_inf is None else 1.0
    for chunk in _chunks(engine, numbers):
        with (
            profiler_label("shardwise.update"),
            offload.on_device(chunk) if offload else nullcontext(),
        ):
            for number in chunk:
                buckets[number].absorb_outside_writes()
                (engine.ignored if buckets[number].is_ignored else gradients).attach(number)
            with global_pieces(buckets, chunk) if engine.gathers_dtensors else nullcontext():
                inner.step(chunk, kwargs, scale, found_inf)
            round_masters_into_weights(buckets[number] for number in chunk)
        if engine.options.offload_gradients:
            engine.reducer.shards.send_home(chunk)


def _chunks(engine: Engine, numbers: list[int]) -> list[list[int]]:
    """Split these buckets into those of each call, where all at once would take too much memory."""
    if engine.gathers_dtensors:
        return [[number] for number in numbers] or [[]]
    return engine.offload.chunks(numbers) if engine.offload.is_on else [numbers]


def _start_gathers(numbers: list[int], buckets: Sequence[Bucket]) -> None:
    # At stage 3 each block is gathered when it runs.
    for bucket in (buckets[number] for number in numbers if buckets[number].shard is None):
        with profiler_label("shardwise.gather"):
            bucket.router.start_gather(bucket.gathered, bucket.bounds)


def gather(engine: Engine) -> None:
    """All-gather the weights with no update, for a subclass that has written the pieces itself."""
    with engine.working():
        engine.parameters.refresh(rebind=True)
        engine.unsharded.before_step()
        engine.sync_ranks(Operation.GATHER)
        engine.parameters.commit_weight_writes()
        engine.offload.wait()
        with (
            engine.exchanging(Operation.GATHER),
            engine.parameters.changing_weights(engine.parameters.slots),
            engine.state.changing(),
            engine.state.partly_updated_until_done("step"),
        ):
            for number, bucket in enumerate(engine.parameters.buckets):
                round_masters_into_weights([bucket])
                if not bucket.is_ignored:
                    _start_gathers([number], engine.parameters.buckets)
            engine.router.finish()


def _agree_on_update(
    engine: Engine, sync_point: SyncPoint, found_inf: Tensor | None
) -> Tensor | None:
    """Compare what only the devices know, and return the overflow flag of all ranks, if any.

    The sync point has compared what the hosts know.
    """
    checks, shards = engine.reducer.checks, engine.reducer.shards
    if sync_point.differs("state_changes"):
        engine.full_state.require_same_changes()
    if sync_point.has("joined"):
        copy_hyperparameters(engine, sync_point)
    elif tensors := device_hyperparameters(engine.parameters):
        checks.require_same(tensors, DEVICE_HYPERPARAMETERS)
    if shards.has_device_factors():
        checks.require_same([shards.scale_vector()], SCALED_DIFFERENTLY)
    if sync_point.highest("assigned"):
        assigned = engine.reducer.assigned
        checks.warn_if(
            assigned.were_clipped_apart(engine.group, engine.router.device), CLIPPED_APART
        )
    checks.before_update(engine.parameters.trainable())
    if not sync_point.highest("skips"):
        return None
    flag = torch.zeros((), dtype=torch.float32, device=engine.router.device)
    return engine.group.all_reduce_(flag if found_inf is None else flag + found_inf, "max")


def copy_hyperparameters(engine: Engine, sync_point: SyncPoint) -> None:
    """Give a rank that has joined the others' hyperparameters, since it steps no scheduler."""
    own = read_hyperparameters(engine.parameters, wait_for_device=True)
    theirs = broadcast_object(engine.group, own, int(sync_point.lowest("active_rank")))
    if theirs != own:
        write_hyperparameters(engine.parameters, theirs)
