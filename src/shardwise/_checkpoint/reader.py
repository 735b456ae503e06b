"""Reading a checkpoint in one process. Nothing here is collective."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardwise._optim.state import MASTER_KEY

from .chunks import Box, KeyPath, Progress
from .data_files import StoredItems
from .files import CheckpointError, Location

# Under a rank whose entries are not rank 0's: its part of the manifest, and the keys that it lacks.
OWN_MANIFEST = ("manifest",)


class Checkpoint:
    """An opened checkpoint, as rank `rank` of `ranks` should see it.

    Objects are checked as they are read. Tensors are not, so call `verify` first.
    """

    def __init__(
        self, path: Location, stored: StoredItems, manifest: dict[str, Any], rank: int, ranks: int
    ) -> None:
        self.path, self._stored, self.manifest = path, stored, manifest
        self.ranks: int = manifest["ranks"]
        self._same_ranks = ranks == self.ranks
        self._keys = self._own_keys(rank)

    def _own_keys(self, rank: int) -> dict[KeyPath, Any]:
        """Where each value is stored."""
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
        """Every file that is not as it was written. Of the contents, one of `parts` is read."""
        return self._stored.problems(part, parts, progress)

    def verify(self, part: int = 0, parts: int = 1) -> None:
        if problems := self.problems(part, parts):
            more = f" (and {len(problems) - 1} more files)" if len(problems) > 1 else ""
            raise CheckpointError(f"The checkpoint is damaged: {problems[0]}{more}.")

    def lost_variants(self) -> list[str]:
        """Parameters that differed between the saving ranks, of which only rank 0's are seen."""
        listed = self.manifest["model"]
        names = {path[1] for path in self._varied_and_lost() if path[0] == "model"}
        varied = [name for name, entry in listed.items() if entry["parameter"] and name in names]
        return varied + sorted(names - listed.keys())

    def lost_state(self, optimizer: str) -> list[str]:
        """As `lost_variants`, the parameters whose state in that optimizer differed."""
        prefix = (*self.manifest["optimizers"][optimizer]["path"], "state")
        return sorted({path[-2] for path in self._varied_and_lost() if path[:-2] == prefix})

    def has_lost_shared_state(self, optimizer: str) -> bool:
        """As `lost_variants`, for the groups, and for state that is no parameter's."""
        prefix, lost = self.manifest["optimizers"][optimizer]["path"], self._varied_and_lost()
        return any((*prefix, part) in lost for part in ("shared", "hyperparameters"))

    def _varied_and_lost(self) -> set[KeyPath]:
        stored = () if self._same_ranks else self._stored.index.planner_data.values()
        return {path[2:] for path in stored if path[0] == "ranks"}

    def __contains__(self, path: KeyPath) -> bool:
        return path in self._keys

    def under(self, *prefix: str) -> list[KeyPath]:
        return [path for path in self._keys if path[: len(prefix)] == prefix]

    def template(self, path: KeyPath) -> torch.Tensor | None:
        """A meta tensor of a stored tensor's shape and dtype, or None for an object."""
        return self._template(self._keys[path])

    def _template(self, key: Any) -> torch.Tensor | None:
        return self._stored.template(key)

    def read_into(self, path: KeyPath, boxes: Sequence[Box]) -> None:
        """Fill views of the stored tensor's blocks, casting to their dtype."""
        self._stored.read_into(self._keys[path], boxes)

    def read(self, path: KeyPath, dtype: torch.dtype | None = None) -> Any:
        """A whole value, on the CPU."""
        return self._value(self._keys[path], dtype)

    def require_readable(self, paths: Iterable[KeyPath]) -> None:
        """Raise now if an object among these would be refused. `verify` sees to the tensors."""
        for path in paths:
            if self.template(path) is None:
                self.read(path)

    def _value(self, key: Any, dtype: torch.dtype | None = None) -> Any:
        return self._stored.read(key, dtype)

    def extra(self) -> dict[str, Any]:
        """What was saved as `extra`. No other part of the checkpoint is read."""
        stored = [path[1] for path in self.under("extra")]
        in_order = dict.fromkeys([*self.manifest["extra"], *stored])
        return {key: self.read(("extra", key)) for key in in_order}

    def state_for(self, live: Any, saved: Any) -> Any:
        """What to give the `load_state_dict` of an object in `extra`."""
        return saved

    def state_path(self, optimizer: str, parameter: str, *key: str) -> KeyPath:
        return (*self.manifest["optimizers"][optimizer]["path"], "state", parameter, *key)

    def state_keys(self, optimizer: str) -> dict[str, list[str]]:
        """For each parameter that has state, the names of its entries, masters aside."""
        keys: dict[str, list[str]] = {}
        for path in self.under(*self.manifest["optimizers"][optimizer]["path"], "state"):
            if path != self.master_path(optimizer, path[-2]):
                keys.setdefault(path[-2], []).append(path[-1])
        return keys

    def master_path(self, optimizer: str, parameter: str) -> KeyPath | None:
        """A plain optimizer has no masters; one left in its state by a load would be stale."""
        path = self.state_path(optimizer, parameter, MASTER_KEY)
        return path if self.manifest["optimizers"][optimizer]["sharded"] and path in self else None

    def optimizer_objects(self, optimizer: str) -> list[Any]:
        """The groups without parameters, state that is no parameter's, and any other keys."""
        prefix = self.manifest["optimizers"][optimizer]["path"]
        groups = "param_groups" if self.manifest["version"] == 1 else "hyperparameters"
        return [self.read((*prefix, part)) for part in (groups, "shared", "other")]

    def finest_copy(self, name: str) -> KeyPath:
        """Where a model entry is stored most precisely: its master weight, if it has one."""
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
        """The model's state dict with nothing below fp32. Tied names share one tensor."""
        aliases = self.manifest["aliases"]
        names = self.manifest["model"]
        values = {
            name: self._read_widened(self.finest_copy(name), progress)
            for name in names
            if name not in aliases
        }
        return {name: values[aliases.get(name, name)] for name in names}

    def optimizer_state(self, name: str = "0", progress: Progress | None = None) -> dict[str, Any]:
        """A plain torch state dict for an optimizer over `weights()`, so with no masters."""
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
