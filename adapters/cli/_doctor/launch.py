"""What the launcher's environment variables say about this process, and the job's c10d store."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

# Each launcher's names for the rank, the number of ranks and the rank on this host. Launchers nest,
# as torchrun or mpirun does under srun, so the innermost comes first.
_VARIABLES = {
    "RANK and WORLD_SIZE": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MVAPICH": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    "PMI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # Not SLURM_NTASKS, which a batch script has too, though it is one process.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
_RANKS_ON_THIS_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_DEFAULT_PORT = 29500


class Launch(NamedTuple):
    """This process's place in the job. The defaults are those of a process with no launcher."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    # Where the c10d store listens. torchrun's agent serves it; under other launchers rank 0 does.
    address: str = ""
    port: int = _DEFAULT_PORT
    serves_store: bool = False
    # torchrun keeps its store across restarts, so each attempt needs keys of its own.
    key_prefix: str = "shardwise-doctor/0"

    def open_store(self, timeout: timedelta) -> tuple[Any, Any]:
        """Return two connections to the store, since a wait in one holds it against threads."""
        if self.size == 1:
            store = dist.HashStore()  # type: ignore[attr-defined]
            return store, store
        first, second = (
            dist.TCPStore(  # type: ignore[attr-defined]
                self.address, self.port, None, is_server, timeout, wait_for_workers=False
            )
            for is_server in (self.serves_store, False)
        )
        return first, second

    def advice(self) -> str:
        """Say what to look at when the ranks do not find each other."""
        if self.size == 1:
            return ""
        return (
            f"All {self.size} ranks must start, and reach {self.address}:{self.port}. On CPUs, "
            "several hosts may also need GLOO_SOCKET_IFNAME."
        )


def read_launch(environment: Mapping[str, str]) -> Launch:
    """Parse the variables of whichever launcher started this process."""

    def number(name: str, default: int = 0) -> int:
        text = environment.get(name, str(default))
        if not text.isdecimal():
            raise ValueError(f"{name} must be a whole number, not {text!r}.")
        return int(text)

    launcher = next(
        (name for name, names in _VARIABLES.items() if set(names[:2]) <= environment.keys()), None
    )
    if launcher is None:
        return Launch()
    rank_name, size_name, local_name = _VARIABLES[launcher]
    rank, size = number(rank_name), number(size_name)
    if rank >= size:
        raise ValueError(f"{rank_name} is {rank}, but {size_name} is only {size}.")
    # Under srun, PMI and a script that exports RANK give no local rank of their own.
    local_rank = number(local_name if local_name in environment else "SLURM_LOCALID", rank)
    is_one_host = size == 1 or any(number(name) == size for name in _RANKS_ON_THIS_HOST)
    address = environment.get("MASTER_ADDR") or (
        "127.0.0.1" if is_one_host else _first_slurm_host(environment, size)
    )
    if not address:
        raise ValueError(
            f"This process is one of {size} ranks ({launcher}), but MASTER_ADDR is not set. Set it "
            "to rank 0's host on every rank, as in `mpirun -x MASTER_ADDR=node0`."
        )
    return Launch(
        "torchrun" if "TORCHELASTIC_RUN_ID" in environment else launcher,
        rank,
        size,
        local_rank,
        address,
        number("MASTER_PORT", _DEFAULT_PORT),
        rank == 0 and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        f"shardwise-doctor/{number('TORCHELASTIC_RESTART_COUNT')}",
    )


def _first_slurm_host(environment: Mapping[str, str], size: int) -> str:
    """Return the first name of a list such as `gpu[03-06,09],big1`, if srun started the ranks."""
    # mpirun starts only its daemons through srun, in a step that may leave out rank 0's host.
    if environment.get("SLURM_STEP_NUM_TASKS") != str(size):
        return ""
    hosts = environment.get("SLURM_STEP_NODELIST", "")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
