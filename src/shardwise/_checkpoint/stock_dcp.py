"""Reading a folder that stock DCP saved from `get_state_dict`, as if it were one of ours.

DCP flattens the script's own dictionary, whose keys can be anything. So the parts are recognised by
their form: an optimizer has `param_groups`, a model is a dictionary of tensors, and the rest is
`extra`.
"""

import copy
import os
import warnings
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from . import metadata, objects
from .chunks import KeyPath
from .data_files import StoredItems
from .files import CheckpointError, Location, locate
from .optimizers import UNNAMED
from .reader import Checkpoint

# A path into the saved dictionary. Each step is a dictionary key or a list index.
Steps = tuple[Any, ...]
# The saved dictionary, with DCP's key in place of each value, and lists as dictionaries.
Tree = dict[Any, Any]


def open_checkpoint(
    path: str | os.PathLike[str], rank: int = 0, ranks: int = 1, modules: Collection[str] = ()
) -> Checkpoint:
    """Open a checkpoint that either shardwise or stock DCP wrote.

    `modules` holds the names of the caller's modules, if it passed a dict of them. They help to
    find the models in a folder of stock DCP.
    """
    folder = locate(path)
    index, manifest = metadata.read(folder)
    if manifest is not None:
        stored = StoredItems(folder, index, manifest["files"])
        return Checkpoint(folder, stored, manifest, rank, ranks)
    try:
        return RecipeCheckpoint(folder, index, modules)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"{folder} is damaged, or does not have the form that get_state_dict gives: "
            f"{type(error).__name__}: {error}."
        ) from error


def _tree_of(index: Metadata) -> Tree:
    """Rebuild the nesting of the saved dictionary from DCP's index."""
    root: Tree = {}
    for key in index.state_dict_metadata:
        *steps, last = (index.planner_data or {}).get(key, (key,))
        branch = root
        for step in steps:
            branch = branch.setdefault(step, {})
        branch[last] = key
    return root


def _is_flat_optimizer(tree: Tree) -> bool:
    return any(str(key).startswith("param_groups.") for key in tree)


def _files_of(path: Location, index: Metadata) -> dict[str, Any]:
    """Return the extents of each data file's items, and raise on gaps, overlaps or transforms."""
    files: dict[str, list[Any]] = {}
    for place in index.storage_data.values():
        if getattr(place, "transform_descriptors", None):
            raise CheckpointError(
                f"{path} was written through {place.transform_descriptors[0]}, which shardwise "
                "cannot read. Load it with torch.distributed.checkpoint, and save it without."
            )
        files.setdefault(place.relative_path, []).append((place.offset, place.length, None))
    for name, extents in files.items():
        extents.sort()
        starts = accumulate((length for _, length, _ in extents[:-1]), initial=0)
        if [offset for offset, _, _ in extents] != list(starts):
            raise CheckpointError(f"{path} is damaged: its index has gaps or overlaps in {name}.")
    return dict(sorted(files.items()))


class RecipeCheckpoint(Checkpoint):
    """A checkpoint that was saved with `get_state_dict` and `dcp.save`.

    The constructor derives a manifest and our paths from DCP's index, so the rest of a load can
    treat both kinds of checkpoint alike. The manifest's `version` is None, and it lists no
    optimizer classes, since stock DCP records none. Nor is there random state, or a value for each
    rank.
    """

    def __init__(self, path: Location, index: Metadata, modules: Collection[str]) -> None:
        files = _files_of(path, index)
        manifest: dict[str, Any] = {
            **dict.fromkeys(("version", "saved_at")),
            "folder": getattr(getattr(index, "storage_meta", None), "save_id", None),
            "ranks": len({name.split("_")[2] for name in files if name.startswith("__")}),
            "files": files,
            **{part: {} for part in ("model", "aliases", "optimizers")},
            **{part: [] for part in ("modules", "excluded", "extra")},
        }
        super().__init__(path, StoredItems(path, index, files), manifest, 0, 0)
        self._root = _tree_of(index)
        self._objects: dict[str, list[Any]] = {}
        self._flat_optimizers: list[str] = []
        self._finest: dict[str, KeyPath] = {}
        optimizers: dict[Steps, Tree] = {}
        holders: dict[Steps, Tree] = {}
        self._sort((), self._root, optimizers, holders)
        groups = {steps: self._value(tree["param_groups"]) for steps, tree in optimizers.items()}
        trained = {
            name for each in groups.values() for group in each for name in group.get("params", ())
        }
        models = _choose_models(holders, modules, trained)
        for name, steps in _labels(models).items():
            self._add_model(models[steps], name if modules or len(models) > 1 else "")
        for name, steps in _labels(optimizers).items():
            self._add_optimizer(name or "0", optimizers[steps], groups[steps], models.values())
        self._add_extra([*models, *optimizers])

    def _own_keys(self, rank: int) -> dict[KeyPath, Any]:
        return {}

    def _varied_and_lost(self) -> set[KeyPath]:
        return set()

    def _sort(
        self, steps: Steps, tree: Tree, optimizers: dict[Steps, Tree], holders: dict[Steps, Tree]
    ) -> None:
        """Collect the optimizers in `optimizers`, and the dictionaries of tensors in `holders`.

        Flattened optimizers cannot be loaded, so they are remembered and removed from `tree`.
        """
        if "param_groups" in tree:
            optimizers[steps] = tree
            return
        if any(isinstance(key, str) and self._template(tree[key]) is not None for key in tree):
            holders[steps] = tree
        for step, child in list(tree.items()):
            if isinstance(child, dict) and _is_flat_optimizer(child):
                self._flat_optimizers.append(step)
                del tree[step]
            elif isinstance(child, dict) and not str(step).endswith("_extra_state"):
                self._sort((*steps, step), child, optimizers, holders)

    def _add_model(self, tree: Tree, module: str) -> None:
        self.manifest["modules"] += [module] if module else []
        for key, value in tree.items():
            name, stored = f"{module}.{key}" if module else key, self._template(value)
            self._keys["model", name] = value
            self.manifest["model"][name] = {
                "shape": None if stored is None else list(stored.shape),
                "dtype": None if stored is None else str(stored.dtype).removeprefix("torch."),
                "parameter": False,
            }

    def _add_optimizer(
        self, name: str, tree: Tree, groups: list[dict[str, Any]], models: Collection[Tree]
    ) -> None:
        state, members = dict(tree.get("state", {})), []
        for group in groups:
            own: list[dict[str, Any]] = []
            members.append(own)
            for listed in group.pop("params", ()):
                entry = state.pop(str(listed), {})
                member = listed if isinstance(listed, str) else f"{UNNAMED}{listed}"
                shape = self._shape_of(entry, [each[listed] for each in models if listed in each])
                own.append({"name": member, "shape": shape})
                for key, value in entry.items():
                    self._keys["optimizer", name, "state", member, key] = value
        other = {key: tree[key] for key in tree.keys() - {"state", "param_groups"}}
        self._objects[name] = [groups, self._value(state), self._value(other)]
        self.manifest["optimizers"][name] = {
            "path": ["optimizer", name],
            "classes": [],
            "sharded": True,  # it holds masters if a sharded optimizer made the state dict
            "groups": members,
        }

    def _shape_of(self, entry: Tree, weights: list[Any]) -> list[int] | None:
        """Infer a parameter's shape from the model weights of its name, or else from its state.

        Where several modules have such a weight, one whose shape occurs in the state is preferred.
        """
        held, named = (
            [list(each.shape) for each in map(self._template, keys) if each is not None]
            for keys in (entry.values(), weights)
        )
        widest = max(filter(None, held), key=len, default=None)
        return next((shape for shape in named if shape in held), named[0] if named else widest)

    def _add_extra(self, taken: list[Steps]) -> None:
        """Register as `extra` everything outside `taken`, the paths of models and optimizers.

        A value beside a model or an optimizer loses the prefix of a wrapper such as `app`, unless
        its key would then collide with another.
        """

        def add(steps: Steps, tree: Tree) -> None:
            for step, child in tree.items():
                below = (*steps, step)
                if below in taken:
                    continue
                if any(each[: len(below)] == below for each in taken):
                    add(below, child)
                else:
                    is_free = not steps or (step not in self._root and ("extra", step) not in self)
                    self._keys["extra", str(step) if is_free else metadata.key_of(below)] = child

        if () not in taken:
            add((), self._root)

    def _template(self, key: Any) -> torch.Tensor | None:
        return None if isinstance(key, dict) else super()._template(key)

    def _value(self, key: Any, dtype: torch.dtype | None = None) -> Any:
        if not isinstance(key, dict):
            return super()._value(key, dtype)
        values = {step: self._value(child) for step, child in key.items()}
        if values and all(isinstance(step, int) for step in values):
            return [values.get(place, {}) for place in range(max(values) + 1)]
        return values

    def optimizer_objects(self, optimizer: str) -> list[Any]:
        return copy.deepcopy(self._objects[optimizer])

    def finest_copy(self, name: str) -> KeyPath:
        # Cached, since the model and each optimizer ask, and an answer reads two full tensors.
        if name not in self._finest:
            self._finest[name] = self._own_master_or_weight(name)
        return self._finest[name]

    def _own_master_or_weight(self, name: str) -> KeyPath:
        """Return the path of a weight's master if it rounds to the weight, or else the weight's.

        A master that does not is stale, or belongs to another module's parameter of the same name.
        """
        master, own = super().finest_copy(name), ("model", name)
        if master == own or (stored := self.template(own)) is None:
            return own
        return master if torch.equal(self.read(master, stored.dtype), self.read(own)) else own

    def why_no_optimizer(self) -> str:
        if not self._flat_optimizers:
            return super().why_no_optimizer()
        return (
            f"its {self._flat_optimizers[0]!r} was saved with flatten_optimizer_state_dict=True, "
            "which records no groups. Load it with get_state_dict, dcp.load and set_state_dict."
        )

    def extra(self) -> dict[str, Any]:
        """Return the saved `extra`, leaving out with a warning any entry that could run code.

        Stock DCP pickles arbitrary objects, and one of them must not keep the rest from loading.
        """
        values = {}
        for path in self.under("extra"):
            try:
                values[path[1]] = self.read(path)
            except objects.Refusal as error:
                warnings.warn(f"{error} {path[1]!r} is left out.", stacklevel=2)
        return values

    def state_for(self, live: Any, saved: Any) -> Any:
        return _with_keys_of(live.state_dict(), saved)


def _labels(parts: Collection[Steps]) -> dict[str, Steps]:
    """Name each path by its last key or, if any two share a last key, by all of its keys."""
    lasts = [steps[-1:] for steps in parts]
    is_clear = len(set(lasts)) == len(lasts)
    return {metadata.key_of(steps[-1:] if is_clear else steps): steps for steps in parts}


def _choose_models(
    holders: dict[Steps, Tree], modules: Collection[str], trained: set[Any]
) -> dict[Steps, Tree]:
    """Return the dictionaries of tensors that are models, by the first rule that any matches."""
    labels = {steps: label for label, steps in _labels(holders).items()}
    signs = (
        [steps for steps in holders if labels[steps] in modules],
        [steps for steps in holders if labels[steps] == "model"],
        [steps for steps in holders if "model" in labels[steps].lower()],
        [steps for steps in holders if not trained.isdisjoint(holders[steps])],
        [steps for steps in holders if steps],
        list(holders),
    )
    return {steps: holders[steps] for steps in next(filter(None, signs), [])}


def _with_keys_of(live: Any, saved: Any) -> Any:
    """Undo in `saved` what DCP's flattening did, using the state dict `live` as a guide.

    Flattening turns every key into a string, and drops empty dictionaries.
    """
    if isinstance(live, list) and isinstance(saved, list):
        return [*map(_with_keys_of, live, saved), *saved[len(live) :]]
    if not (isinstance(live, Mapping) and isinstance(saved, dict)):
        return saved
    keys = {str(key): key for key in live}
    restored = {key: value for key, value in live.items() if _is_hollow(value)}
    for text, value in saved.items():
        is_number = live and all(type(key) is int for key in live) and text.lstrip("-").isdigit()
        key = int(text) if is_number else keys.get(text, text)
        restored[key] = _with_keys_of(live.get(key), value)
    return type(live)(restored) if isinstance(live, Counter | OrderedDict) else restored


def _is_hollow(value: Any) -> bool:
    """Return whether a value has only empty dictionaries in it, so that flattening drops it."""
    if isinstance(value, Mapping):
        return all(map(_is_hollow, value.values()))
    return isinstance(value, list) and bool(value) and all(map(_is_hollow, value))
