"""Reading a checkpoint in one process. Nothing here is collective."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardwise._optim.pieces import MASTER_KEY

from .chunks import Box, KeyPath, Progress
from .data_files import StoredItems
from .files import CheckpointError, Location

# The path, under `ranks.<r>`, of rank r's part of the manifest and the keys that it lacks. It is
# stored only if that rank's entries differ from rank 0's.
OWN_MANIFEST = ("manifest",)


class Checkpoint:
    """An open checkpoint, as seen by rank `rank` in a job of `ranks` ranks.

    Values are addressed by paths such as `("model", name)`. If the job has as many ranks as saved
    the checkpoint, a path gives the value that this rank saved; otherwise it gives rank 0's. The
    choice is made once, on opening, so all reads agree.

    An object's checksum is verified whenever it is read. A tensor's is not, so call `verify` first.
    """

    def __init__(
        self, path: Location, stored: StoredItems, manifest: dict[str, Any], rank: int, ranks: int
    ) -> None:
        self.path, self._stored, self.manifest = path, stored, manifest
        self.ranks: int = manifest["ranks"]
        self._same_ranks = ranks == self.ranks
        self._keys = self._own_keys(rank)

    def _own_keys(self, rank: int) -> dict[KeyPath, Any]:
        """Map each path that this rank sees to its DCP key, and adopt the rank's own manifest."""
        keys, own = {}, {}
        for key, path in self._stored.index.planner_data.items():
            if path[0] != "ranks":
                keys[path] = key
            elif self._same_ranks and path[1] == str(rank):
                own[path[2:]] = key
        if OWN_MANIFEST in own:
            described = self._stored.read(own.pop(OWN_MANIFEST))
            for path in described.pop("absent"):
                del keys[tuple(path)]
            self.manifest = {**self.manifest, **described}
        keys.update(own)
        for alias, source in self.manifest["aliases"].items():
            keys["model", alias] = keys["model", source]
        return keys

    @property
    def optimizer_names(self) -> list[str]:
        return list(self.manifest["optimizers"])

    def why_no_optimizer(self) -> str:
        return "it was saved without one."

    def file_sizes(self) -> dict[str, int]:
        return self._stored.file_sizes()

    def problems(
        self, part: int = 0, parts: int = 1, progress: Progress | None = None
    ) -> list[str]:
        """Describe each damaged file, checking all sizes and one of `parts` shares of the data."""
        return self._stored.problems(part, parts, progress)

    def verify(self, part: int = 0, parts: int = 1) -> None:
        if problems := self.problems(part, parts):
            more = f" (and {len(problems) - 1} more files)" if len(problems) > 1 else ""
            raise CheckpointError(f"The checkpoint is damaged: {problems[0]}{more}.")

    def lost_variants(self) -> list[str]:
        """Return the parameters that differed between the saving ranks and load as rank 0's.

        Entries that rank 0 did not have are listed too. The list is empty on as many ranks as saved
        the checkpoint, where each rank gets its own values back.
        """
        listed = self.manifest["model"]
        names = {path[1] for path in self._varied_and_lost() if path[0] == "model"}
        varied = [name for name, entry in listed.items() if entry["parameter"] and name in names]
        return varied + sorted(names - listed.keys())

    def lost_state(self, optimizer: str) -> list[str]:
        """Return the parameters whose optimizer state differed by rank and loads as rank 0's."""
        prefix = (*self.manifest["optimizers"][optimizer]["path"], "state")
        return sorted({path[-2] for path in self._varied_and_lost() if path[:-2] == prefix})

    def has_lost_shared_state(self, optimizer: str) -> bool:
        """Return whether groups or non-parameter state differed by rank and load as rank 0's."""
        prefix, lost = self.manifest["optimizers"][optimizer]["path"], self._varied_and_lost()
        return any((*prefix, part) in lost for part in ("shared", "hyperparameters"))

    def _varied_and_lost(self) -> set[KeyPath]:
        """Return the paths of per-rank values that cannot be restored on this number of ranks."""
        stored = () if self._same_ranks else self._stored.index.planner_data.values()
        return {path[2:] for path in stored if path[0] == "ranks"}

    def __contains__(self, path: KeyPath) -> bool:
        return path in self._keys

    def under(self, *prefix: str) -> list[KeyPath]:
        return [path for path in self._keys if path[: len(prefix)] == prefix]

    def template(self, path: KeyPath) -> torch.Tensor | None:
        """Return a meta tensor of a stored tensor's shape and dtype, or None for an object."""
        return self._template(self._keys[path])

    def _template(self, key: Any) -> torch.Tensor | None:
        return self._stored.template(key)

    def read_into(self, path: KeyPath, boxes: Sequence[Box]) -> None:
        """Fill each box's view with that block of the stored tensor, cast to the view's dtype."""
        self._stored.read_into(self._keys[path], boxes)

    def read(self, path: KeyPath, dtype: torch.dtype | None = None) -> Any:
        """Return a stored object, or a full tensor on the CPU."""
        return self._value(self._keys[path], dtype)

    def require_readable(self, paths: Iterable[KeyPath]) -> None:
        """Raise now if an object at one of `paths` cannot be loaded. `verify` checks tensors."""
        for path in paths:
            if self.template(path) is None:
                self.read(path)

    def _value(self, key: Any, dtype: torch.dtype | None = None) -> Any:
        return self._stored.read(key, dtype)

    def extra(self) -> dict[str, Any]:
        """Return what was saved as `extra`, without reading any other part of the checkpoint."""
        stored = [path[1] for path in self.under("extra")]
        in_order = dict.fromkeys([*self.manifest["extra"], *stored])
        return {key: self.read(("extra", key)) for key in in_order}

    def state_for(self, live: Any, saved: Any) -> Any:
        """Return the `saved` state of an object in `extra`, as `live.load_state_dict` needs it."""
        return saved

    def state_path(self, optimizer: str, parameter: str, *key: str) -> KeyPath:
        return (*self.manifest["optimizers"][optimizer]["path"], "state", parameter, *key)

    def state_keys(self, optimizer: str) -> dict[str, list[str]]:
        """Return the keys of each parameter's saved state, leaving out master weights."""
        keys: dict[str, list[str]] = {}
        for path in self.under(*self.manifest["optimizers"][optimizer]["path"], "state"):
            if path != self.master_path(optimizer, path[-2]):
                keys.setdefault(path[-2], []).append(path[-1])
        return keys

    def master_path(self, optimizer: str, parameter: str) -> KeyPath | None:
        """Return the path of a parameter's saved master weight, or None if it has none.

        A plain optimizer never updates a master, so one that a load left in its state is stale and
        does not count.
        """
        path = self.state_path(optimizer, parameter, MASTER_KEY)
        return path if self.manifest["optimizers"][optimizer]["sharded"] and path in self else None

    def optimizer_objects(self, optimizer: str) -> list[Any]:
        """Return an optimizer's hyperparameters, non-parameter state and other state-dict keys."""
        prefix = self.manifest["optimizers"][optimizer]["path"]
        groups = "param_groups" if self.manifest["version"] == 1 else "hyperparameters"
        return [self.read((*prefix, part)) for part in (groups, "shared", "other")]

    def finest_copy(self, name: str) -> KeyPath:
        """Return the path of a model entry's most precise copy: its master, if it has one."""
        source = self.manifest["aliases"].get(name, name)
        masters = (self.master_path(each, source) for each in self.optimizer_names)
        return next(filter(None, masters), ("model", name))

    def _read_widened(self, path: KeyPath, progress: Progress | None) -> Any:
        template = self.template(path)
        narrow = template is not None and template.is_floating_point() and template.itemsize < 4
        value = self.read(path, torch.float32 if narrow else None)
        if progress is not None and template is not None:
            progress(template.numel())
        return value

    def weights(self, progress: Progress | None = None) -> dict[str, Any]:
        """Return the model's state dict, with floats below fp32 widened to fp32.

        A weight is read from its master where there is one. Tied names share one tensor.
        """
        aliases = self.manifest["aliases"]
        names = self.manifest["model"]
        values = {
            name: self._read_widened(self.finest_copy(name), progress)
            for name in names
            if name not in aliases
        }
        return {name: values[aliases.get(name, name)] for name in names}

    def optimizer_state(self, name: str = "0", progress: Progress | None = None) -> dict[str, Any]:
        """Return a plain torch state dict, without masters, for an optimizer over `weights()`."""
        described = self.manifest["optimizers"][name]
        keys = self.state_keys(name)
        groups, state, other = self.optimizer_objects(name)
        index = 0
        for group, members in zip(groups, described["groups"], strict=True):
            group["params"] = list(range(index, index + len(members)))
            for member in members:
                entries = {
                    key: self._read_widened(self.state_path(name, member["name"], key), progress)
                    for key in keys.get(member["name"], ())
                }
                if entries:
                    state[index] = entries
                index += 1
        return {"state": state, "param_groups": groups, **other}
