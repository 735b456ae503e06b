"""How tensor, expert and pipeline parallelism divide a job, for `shardwise plan`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwise import MemoryReport, estimate_memory

from ._shared import counted


@dataclass(frozen=True)
class Division:
    """A job's sizes. `experts` counts those of the `parameters` that expert parallelism spreads."""

    parameters: int
    experts: int
    ranks: int
    tensor: int
    expert: int
    pipeline: int

    @property
    def ranks_of_stage(self) -> int:
        return self.ranks // self.pipeline

    @property
    def data(self) -> int:
        """The number of different batches."""
        return self.ranks_of_stage // self.tensor

    @property
    def sizes(self) -> dict[str, int]:
        return {kind: getattr(self, kind) for kind in ("data", "tensor", "expert", "pipeline")}

    @property
    def has_dtensors(self) -> bool:
        return self.tensor > 1 or self.expert > 1

    @property
    def is_whole(self) -> bool:
        """Whether each rank runs all of the model."""
        return self.pipeline == 1 and not self.has_dtensors

    @property
    def dense(self) -> int:
        """A rank's part of the parameters that are not experts'."""
        return -(-(self.parameters - self.experts) // (self.pipeline * self.tensor))

    @property
    def local(self) -> int:
        """A rank's part of the model, before any sharding."""
        return self.dense + -(-self.experts // (self.pipeline * self.expert))

    @property
    def remedy(self) -> str:
        """What would shrink the setting that needs least. No sharding shrinks a DTensor itself."""
        kinds = [kind for kind in ("tensor", "expert") if getattr(self, kind) > 1]
        flags = " or ".join(f"--{kind}-parallel-size" for kind in (*kinds, "pipeline"))
        return f"a larger {flags}" if kinds else "more ranks"

    def check(self, shard_group_size: int | None) -> None:
        """Raise if the sizes do not fit the ranks, or hybrid sharding does not fit the sizes."""
        if self.ranks % (self.tensor * self.pipeline):
            kinds = (kind for kind in ("tensor", "pipeline") if self.sizes[kind] > 1)
            flags = " times ".join(f"--{kind}-parallel-size {self.sizes[kind]}" for kind in kinds)
            raise ValueError(f"{flags} does not divide --ranks {self.ranks}, which counts all GPUs")
        within = f"the {counted(self.data, 'data-parallel rank')}"
        if self.data < self.ranks:
            within += " that the other sizes leave"
        if self.data % self.expert:
            raise ValueError(f"--expert-parallel-size {self.expert} does not divide {within}")
        if shard_group_size and self.has_dtensors:
            raise ValueError(
                "hybrid sharding does not work with tensor or expert parallelism. Leave "
                "--shard-group-size out"
            )
        if self.data % (shard_group_size or 1):
            raise ValueError(f"--shard-group-size {shard_group_size} does not divide {within}")

    def allows(self, options: Mapping[str, Any]) -> bool:
        """Whether the optimizer accepts these options."""
        return self.tensor == 1 or options.get("stage") != 3

    def averages(self, options: Mapping[str, Any]) -> bool:
        """Whether these options train rightly by themselves. DDP cannot wrap DTensors."""
        return options.get("stage", 0) > 1 or not self.has_dtensors or self.data == 1

    def estimate(self, dtype: torch.dtype, options: Mapping[str, Any]) -> MemoryReport:
        """What `memory_report()` would give on a rank.

        Each local tensor is sharded over the ranks that hold it. So however a stage's weights are
        cut, whatever is sharded is spread evenly over all of that stage's ranks.
        """
        ranks = self.ranks_of_stage
        report = estimate_memory(-(-self.parameters // self.pipeline), ranks, dtype, **options)
        if not self.has_dtensors:
            return report
        plain = estimate_memory(self.local, 1, dtype).unsharded
        device, host = replace(report.sharded, parameters=plain.parameters), report.host
        if options.get("stage") == 1:
            device = replace(device, gradients=plain.gradients)
        if options.get("stage") == 3:  # which shards the dense weights alone
            dense = estimate_memory(self.dense, ranks, dtype, **options)
            experts = plain.parameters - dense.unsharded.parameters
            device = replace(device, parameters=dense.sharded.parameters + experts)
            host = replace(host, parameters=dense.host.parameters)
        return replace(report, sharded=device, host=host, unsharded=plain)

    def accumulated(self, dtype: torch.dtype, options: Mapping[str, Any]) -> int:
        """The full gradients that stage 2 holds beside its shards during a pipeline's schedule."""
        is_held = self.pipeline > 1 and options.get("stage") == 2 and self.ranks_of_stage > 1
        return self.local * dtype.itemsize if is_held else 0

    def notes(self) -> list[str]:
        notes = []
        if self.tensor > 1:
            notes.append("Stage 3 does not work with tensor parallelism.")
        if self.expert > 1:
            cutter = "tensor parallelism" if self.tensor > 1 else "stage 3"
            notes.append(f"A rank's experts are whole: {cutter} divides only the other weights.")
        if not self.averages({}):
            notes.append(
                "Unsharded and at stage 1 the script must average the gradients, since DDP cannot "
                "wrap DTensors."
            )
        if self.pipeline > 1:
            notes.append("The pipeline's stages count as equal in size.")
            notes.append(
                "At stage 2 the peak has a rank's full gradients, which a schedule accumulates."
            )
        return notes
