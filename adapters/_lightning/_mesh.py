"""The mesh of `ModelParallelStrategy`, and the checks of a model and its batches against that."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardwise.integration import Options, Ranks

from ._dtensors import dtensors_of

Size = int | Literal["auto"]
DATA, TENSOR = "data_parallel", "tensor_parallel"
_SAMPLED_ELEMENTS = 4096
# An input may be another model's output, from kernels that are not deterministic.
_TOLERANCE = 0.02


class Sizes:
    """The two sizes as they were given, and after `connect` their mesh."""

    def __init__(self, data: Size, tensor: Size) -> None:
        for name, size in ((DATA, data), (TENSOR, tensor)):
            if size != "auto" and not (type(size) is int and size > 0):
                raise ValueError(
                    f"{name}_size must be a positive whole number or 'auto', not {size!r}."
                )
        self._data, self._tensor = data, tensor
        # It is 1 while "auto" waits for the number of ranks.
        self.tensor = 1 if tensor == "auto" else tensor
        self.mesh: DeviceMesh | None = None

    def settle(self, ranks: int, ranks_of_host: int) -> None:
        """Give "auto" its value: the rest of the ranks, or for both sizes, a host's ranks."""
        if self._tensor == "auto":
            self.tensor = ranks_of_host if self._data == "auto" else max(ranks // self._data, 1)
        if ranks % self.tensor or self._data not in ("auto", ranks // self.tensor):
            raise ValueError(
                f"data_parallel_size={self._data!r} times tensor_parallel_size={self._tensor!r} "
                f"must be the number of ranks, which is {ranks}. Change them, or devices=."
            )

    def connect(self, ranks: int, device: torch.device) -> DeviceMesh:
        """Collective. The mesh, which is made once, since the model's DTensors refer to it."""
        if self.mesh is None:
            shape = ranks // self.tensor, self.tensor
            self.mesh = init_device_mesh(device.type, shape, mesh_dim_names=(DATA, TENSOR))
        return self.mesh


def check_options(options: Options, cause: str, may_be_stage_3: bool = False) -> None:
    """Raise for an option that `cause`, which brings DTensors, rules out."""
    if options.stage == 1:
        raise ValueError(
            f"{cause} does not work at stage 1, whose DistributedDataParallel cannot wrap "
            "DTensors. Pass stage=2, which gives the same results."
        )
    if options.stage == 3 and not may_be_stage_3:
        raise ValueError(
            f"{cause} does not work at stage 3, which cannot shard DTensors. Pass stage=2, with "
            "offload_optimizer=True if memory is short; or keep stage 3 and leave the model plain."
        )
    given = {
        "process_group or device_mesh": options.process_group is not None,
        "hybrid sharding": options.shard_group_size is not None,
        "sharding_scheme": options.sharding_scheme is not None,
        "overlap_gather": options.overlap_gather and options.stage != 3,
    }
    for name in (name for name, is_given in given.items() if is_given):
        raise ValueError(
            f"{cause} cannot be combined with {name}. Leave that out: tensor_parallel_size and "
            "data_parallel_size say how the ranks are grouped."
        )


def require_no_fsdp(model: nn.Module) -> None:
    for module in (each for each in model.modules() if isinstance(each, FSDPModule)):
        raise ValueError(
            f"fully_shard was applied to a {type(module).__name__.removeprefix('FSDP')}, but this "
            "strategy shards over the data-parallel ranks by itself. Remove the calls of "
            "fully_shard, and keep those of parallelize_module."
        )


def check_model(model: nn.Module, options: Options, tensor_size: int) -> bool:
    """Raise if the model's DTensors would give wrong results, and tell whether it has any.

    Each run of `tensor_size` ranks gets the same batch. A mesh that reaches beyond one such run is
    right only for experts, which are sent tokens from all of its ranks.
    """
    tensors = dtensors_of(model)
    of_experts = {each.device_mesh for each in tensors.values() if _is_stack(each)}
    first = {each.device_mesh: name for name, each in reversed(tensors.items())}
    for mesh, name in first.items():
        ranks = mesh.mesh.flatten().tolist()
        if len({rank // tensor_size for rank in ranks}) > 1 and mesh not in of_experts:
            raise ValueError(
                f"{name} is a DTensor on ranks {ranks}, which get different batches. Give the "
                f"strategy tensor_parallel_size={len(ranks)}, and parallelize the model over "
                f'device_mesh["{TENSOR}"].'
            )
        check_options(options, f"The DTensor {name}", may_be_stage_3=mesh in of_experts)
    return bool(tensors)


def _is_stack(tensor: DTensor) -> bool:
    return tensor.dim() > 2 and any(each.is_shard(0) for each in tensor.placements)


def _samples(value: Any) -> Iterator[tuple[list[int], list[Any]]]:
    """The shape and some elements of each ordinary tensor in a batch."""
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            flat = value.detach().flatten()
            yield list(value.shape), flat[:: 1 + len(flat) // _SAMPLED_ELEMENTS].tolist()
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _samples([getattr(value, each.name, None) for each in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _samples(item)


def _are_alike(ours: list[Any], theirs: list[Any]) -> bool:
    inexact = (abs(x) for x in ours if isinstance(x, float | complex) and abs(x) < torch.inf)
    limit = _TOLERANCE * max(inexact, default=0)
    return not any(abs(x - y) > limit for x, y in zip(ours, theirs, strict=True))


def require_same_batch(batch: Any, model: nn.Module, mesh: DeviceMesh) -> None:
    """Collective over the tensor-parallel ranks. Raise unless they have the same batch."""
    ranks = Ranks("Comparing the first batch", mesh[TENSOR])
    (first, seed), *others = ranks.gather((list(_samples(batch)), torch.initial_seed()))
    for theirs, _ in others:
        if [shape for shape, _ in first] != [shape for shape, _ in theirs] or not all(
            _are_alike(ours, other) for (_, ours), (_, other) in zip(first, theirs, strict=True)
        ):
            raise ValueError(
                "The ranks of a tensor-parallel group got different batches, but they compute one "
                "result together. Let Lightning add the sampler, or divide and seed the data by "
                f'device_mesh["{DATA}"].get_local_rank() and not by the global rank, as '
                "seed_everything(workers=True) does. Cut a sequence inside the model's forward."
            )
    drops = any(isinstance(m, nn.Dropout) and m.p and m.training for m in model.modules())
    if drops and any(theirs != seed for _, theirs in others):
        warnings.warn(
            "The ranks of a tensor-parallel group have different seeds, so dropout on an "
            "activation that they share gives wrong gradients. Give them one seed, as "
            "seed_everything(0) does.",
            stacklevel=2,
        )
