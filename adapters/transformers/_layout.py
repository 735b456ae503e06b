"""Which ranks share a batch, in a model that `from_pretrained` has split between them."""

import os
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import gather
from torch import Tensor, nn

from shardwise.integration import Ranks, subgroup

from .. import _split_models
from ._distributed_config import NEEDS_RELEASE

HOW_TO_LOAD = (
    "from_pretrained(..., distributed_config=ShardedDistributedConfig(tp_size=..., ep_size=...))"
)


@dataclass(frozen=True)
class Layout:
    """Each run of `tp_size` ranks shares a batch, and there are `dp_size` such runs."""

    tp_size: int
    dp_size: int

    @property
    def dp_rank(self) -> int:
        return dist.get_rank() // self.tp_size

    @property
    def tp_rank(self) -> int:
        return dist.get_rank() % self.tp_size

    def data_parallel_group(self) -> Any:
        """Collective."""
        ranks = range(self.tp_size * self.dp_size)
        lists = [list(ranks[first :: self.tp_size]) for first in range(self.tp_size)]
        return subgroup(lists, name="the data-parallel ranks")

    def without_repeats(self, gathered: Tensor) -> Tensor:
        """Keep one copy of each batch's part, in a tensor that was gathered from all ranks."""
        rows = len(gathered) // (self.dp_size * self.tp_size)
        return torch.unflatten(gathered, 0, (self.dp_size, self.tp_size, rows))[:, 0].flatten(0, 1)

    def deal_by_batch(self, loader: Any) -> None:
        """Have a loader that rank 0 reads, as for a stream, cut one part for each run of ranks."""
        if not isinstance(loader, DataLoaderDispatcher):
            return
        state = loader.state
        loader.state = SimpleNamespace(
            num_processes=self.dp_size, process_index=state.process_index, device=state.device
        )
        if not isinstance(loader.slice_fn, _Slicer):
            loader.slice_fn = _Slicer(loader.slice_fn, self.dp_rank)

    def require_shared(self, batches: Any, device: torch.device) -> None:
        """Raise on all ranks if any that must share these batches have different ones. Collective.

        Those ranks must also draw the same dropout, though only one may have run the collator.
        """
        total = torch.zeros((), dtype=torch.float64, device=device)
        for tensor in _tensors_in(batches):
            rows = torch.atleast_1d(tensor)[..., None].flatten(1).sum(1).to(total).nan_to_num()
            total += rows @ torch.arange(1, len(rows) + 1).to(total) + tensor.numel()
        states = torch.cat([torch.get_rng_state(), _generators_of(device).get_rng_state()])
        own = torch.stack([total, total.new_tensor(zlib.crc32(states.numpy().tobytes()))])
        everyone = gather(own).view(torch.int64).view(self.dp_size, self.tp_size, 2)
        batches_differ, draws_differ = (everyone != everyone[:, :1]).flatten(0, 1).any(0).tolist()
        if batches_differ:
            raise RuntimeError(
                f"Each {self.tp_size} ranks compute one batch together, but they were given "
                "different ones. Do not seed or split the data by rank: let the dataset and the "
                "collator draw from the seed of the training arguments, and pass a loader of your "
                "own through trainer.accelerator.prepare."
            )
        if draws_differ:
            self.share_random_state(device)

    def share_random_state(self, device: torch.device) -> None:
        """Give the ranks that share a batch the first one's random state. Collective."""
        runs = torch.arange(self.dp_size * self.tp_size).view(self.dp_size, -1).tolist()
        ranks = Ranks("Trainer", subgroup(runs, name="the ranks that share a batch"), device)
        own = random.getstate(), np.random.get_state(), torch.get_rng_state()
        generators = _generators_of(device)
        python, numpy, on_cpu, on_device = ranks.broadcast((*own, generators.get_rng_state()))
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(on_cpu)
        generators.set_rng_state(on_device)


@dataclass
class _Slicer:
    """Moves the rows that a dispatching loader takes by global rank to those of `dp_rank`."""

    cut: Callable[..., Any]
    dp_rank: int

    def __call__(self, batch: Any, rows: slice, process_index: int, num_processes: int) -> Any:
        if rows.start:  # from 0, they are rank 0's, or the spare ones that fill the last batch
            size = rows.stop - rows.start
            rows = slice(self.dp_rank * size, (self.dp_rank + 1) * size)
        return self.cut(batch, rows, process_index=self.dp_rank, num_processes=num_processes)


def _generators_of(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_complex()):
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)


def layout_of(model: nn.Module) -> Layout | None:
    """None for a model that is whole on every rank. Raises for one that cannot be trained."""
    if _split_models.is_under_fsdp(model):
        raise ValueError(
            "The model is wrapped in FSDP, which DistributedConfig does for fsdp_size or "
            "dp_replicate_size above 1, and shardwise does its own sharding. Load it with "
            f"{HOW_TO_LOAD}, or with no such config for sharding={{'stage': 3}}."
        )
    if (loaded := _split_models.loaded_on_mesh(model)) is None:
        if _split_models.has_unmarked_pieces(model):
            raise ValueError(NEEDS_RELEASE)
        if name := _split_models.first_dtensor(model):
            raise ValueError(
                f"{name} is a DTensor that from_pretrained did not make, so Trainer cannot tell "
                f"which ranks share a batch. Load the model with {HOW_TO_LOAD}; or train it in "
                'your own loop, with ShardedOptimizer(..., process_group=mesh["dp"]).'
            )
        return None
    config = loaded.config.distributed_config
    if not hasattr(config, "dp_size"):
        raise ValueError(NEEDS_RELEASE)
    if config.pp_size > 1:
        raise ValueError(
            "ShardedTrainer does not run a pipeline. Leave pp_size out, and split the model with "
            "tp_size or ep_size, or with sharding={'stage': 3}."
        )
    return Layout(config.tp_size, config.dp_size)


def check_options(layout: Layout, options: Mapping[str, Any]) -> None:
    stage = options.get("stage")
    if stage == 1:
        raise ValueError(
            "Stage 1 needs DistributedDataParallel, which cannot wrap a model with tensor or "
            "expert parallelism. Use sharding={'stage': 2}, the default for such a model."
        )
    if stage == 3 and layout.tp_size > 1:
        raise ValueError(
            "Stage 3 does not shard weights beside tensor parallelism. Use sharding={'stage': 2}, "
            "or load the model without tp_size."
        )
    for name in ("process_group", "shard_group_size", "sharding_scheme", "overlap_gather"):
        if options.get(name) and (name, stage) != ("overlap_gather", 3):
            raise ValueError(
                f"sharding[{name!r}] does not work with tensor or expert parallelism, where the "
                "model's mesh says which ranks shard together. Leave it out."
            )


def check_arguments(layout: Layout, args: Any) -> None:
    if args.world_size != layout.tp_size * layout.dp_size:
        raise ValueError(
            f"The model lies on {layout.tp_size * layout.dp_size} ranks, but the training "
            f"arguments see {args.world_size}. Launch with torchrun, and on CPUs set use_cpu=True."
        )
    if layout.tp_size > 1 and args.train_sampling_strategy == "batch_rebalance":
        raise ValueError(
            "batch_rebalance gives every rank a batch of its own, but with tensor parallelism "
            "ranks share one. Use train_sampling_strategy='group_by_length'."
        )


def requested_parallelism(args: Any) -> Any:
    """The `ParallelismConfig` of the training arguments, or else that of `accelerate launch`."""
    given = getattr(args, "parallelism_config", None)
    if given is None and os.getenv("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true":
        from accelerate import ParallelismConfig

        return ParallelismConfig()
    return given


def check_parallelism(layout: Layout | None, requested: Any) -> None:
    """Raise unless a `ParallelismConfig` only repeats how the model lies on the ranks."""
    if requested is None or (layout is None and requested.tp_size == 1):
        return
    if layout is None or requested.non_data_parallel_size not in (1, layout.tp_size):
        found = 1 if layout is None else layout.tp_size
        raise ValueError(
            f"parallelism_config has {requested.non_data_parallel_size} ranks share a batch, but "
            f"the model was loaded with tp_size={found}. Remove it, and use {HOW_TO_LOAD}."
        )
    if requested.non_data_parallel_size > requested.tp_size:
        raise ValueError(
            "shardwise cannot run with context or sequence parallelism. Remove cp_size and sp_size "
            "from parallelism_config, or use the plain Trainer with them."
        )
