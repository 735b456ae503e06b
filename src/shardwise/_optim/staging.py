"""Estimating the device memory that a step holds for a while: buckets in flight, and blocks."""

import torch

from shardwise._comm.transport import MOST_STAGED_BYTES, NativeTransport
from shardwise._optim.offload import ACCELERATOR_CHUNK, SLOTS
from shardwise._params.options import SIXTEEN_BIT, Options
from shardwise._params.parameters import gpu_bucket_bytes
from shardwise._stage3.partition import LARGEST_SHARE

# cuBLAS takes a workspace from torch's allocator in the script's thread, and one in autograd's.
_WORKSPACE_BYTES = 2 * (32 << 20)


def staging_bytes(
    parameters: int, ranks: int, dtype: torch.dtype, options: Options, block: int, table: int
) -> int:
    """Estimate the most that a GPU holds in a step beyond `estimate_memory`, with no activations.

    The model is a transformer with `block` parameters in each block, and `table` in each of two
    embedding tables. Its peak comes as the last bucket is reduced, or with offload in the update.
    """
    shards, size = options.shard_group_size or ranks, dtype.itemsize
    is_stage_3 = options.stage == 3 and (ranks > 1 or options.offload_parameters)
    # The two tables are one block, unless they are much of the model.
    last = 2 * table if is_stage_3 and 2 * table <= LARGEST_SHARE * parameters else table
    bucket = block * size if is_stage_3 else gpu_bucket_bytes(parameters * size)
    update = max(size, 4)
    in_update = _ring_bytes(parameters // shards, last // shards, dtype, options)
    if ranks == 1:
        return _WORKSPACE_BYTES + in_update + 2 * block * size * is_stage_3
    if not is_stage_3:  # the new weights are gathered meanwhile
        in_update += int((1 + NativeTransport.IN_FLIGHT) * bucket)
    # 16-bit gradients travel by all-to-all, which takes a second buffer to receive them.
    buffers = 2 if dtype in SIXTEEN_BIT and options.stage != 1 else 1
    in_flight = 1 + min(NativeTransport.IN_FLIGHT, MOST_STAGED_BYTES // (buffers * bucket))
    in_backward = in_flight * buffers * bucket + last * size
    if options.offload_gradients:
        in_backward += (in_flight + 1) * bucket // size * update // shards
    elif options.stage != 1:  # the last bucket has no shard yet
        in_backward -= last * update // shards
    if is_stage_3:  # several tables are packed into one buffer, and a block is still gathered
        in_backward += block * size + last * size * (last > table)
    if is_stage_3 and not options.reshard_after_forward:  # backward has freed all but these
        in_backward -= (parameters - 2 * table) * size
    return _WORKSPACE_BYTES + int(max(in_backward, in_update))


def _ring_bytes(owned: int, largest: int, dtype: torch.dtype, options: Options) -> int:
    """Return the size of the slots through which offloaded tensors visit the device."""
    update = max(dtype.itemsize, 4)
    each = options.offload_optimizer * update * (3 if dtype in SIXTEEN_BIT else 2)
    each += options.offload_parameters * dtype.itemsize
    chunk = min(owned, max(ACCELERATOR_CHUNK, largest))
    slots = min(SLOTS, -(-owned // max(chunk, 1)))
    return chunk * (slots * each + 2 * update * options.offload_gradients)
