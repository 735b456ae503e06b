"""`load_config`: defaults, then includes, then the file, then overrides."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwise.integration import nearest

from .._limits import MAX_BYTES, check_size, check_tree
from . import _paths, _schema
from ._overrides import apply_overrides
from ._resolve import MAX_ALL_NODES, escape, is_reference, resolve
from ._values import as_mapping, as_number
from ._yaml import read_mapping

MAX_FILES = 100  # far above real configs; includes that repeat can double at each level


def load_config(
    path: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    include_root: str | os.PathLike[str] | None = None,
) -> DictConfig:
    """Read a YAML config and merge it over the defaults.

    Args:
        path: The file. If it is relative and does not exist, it is tried under `include_root`,
            and then in an installed MMF.
        overrides: Command-line words, as `a.b=c` or `a.b c`. They win over every file.
        include_root: Where `includes` are looked for first; then beside the including file, and
            then in MMF's package.

    Returns:
        An OmegaConf config with `${...}` resolved. In a key that shardwise does not read, a
        reference to something undefined stays as it is written.

    Raises:
        FileNotFoundError: The file or one of its includes does not exist.
        ValueError: Anything else is wrong; the message names the file or key and the fix.
    """
    root = None if include_root is None else Path(include_root).expanduser()
    file = _paths.find_config(os.fspath(path), root)
    find = partial(_paths.find_include, include_root=root, root=_paths.mmf_root(file))
    layers: list[tuple[Path, dict[Any, Any]]] = []
    _collect(file, find, [], layers)
    config = _merge(layers)
    apply_overrides(config, overrides or ())
    _apply_learning_rate(config)
    check_tree(config, "The config, with its overrides,", MAX_FILES * MAX_BYTES, MAX_ALL_NODES)
    loaded: DictConfig = OmegaConf.create(resolve(config))
    _schema.warn_of_near_misses(loaded)
    loaded["optimizer"] = escape(_schema.optimizer_section(loaded))
    loaded["scheduler"] = escape(_schema.scheduler_section(loaded))
    OmegaConf.update(loaded, "training", escape(_schema.training_settings(loaded)), merge=True)
    return loaded


def _collect(
    path: Path,
    find: Callable[[str, Path], Path],
    chain: list[Path],
    layers: list[tuple[Path, dict[Any, Any]]],
) -> None:
    """Append the file's includes and then the file, so that later layers win."""
    if any(path.samefile(ancestor) for ancestor in chain):
        cycle = " -> ".join(map(str, [*chain, path]))
        raise ValueError(f"The includes form a cycle: {cycle}. Remove one of them.")
    if len(layers) + len(chain) >= MAX_FILES:
        raise ValueError(
            f"{chain[0]} is past the limit of {MAX_FILES} files, with each counted as often as "
            "it is included. Include fewer."
        )
    content = read_mapping(path)
    includes = content.pop("includes", None) or []
    if isinstance(includes, str):
        includes = [includes]
    if not isinstance(includes, list) or not all(isinstance(name, str) for name in includes):
        raise ValueError(f"{path}: includes must be a list of paths, not {includes!r}.")
    for key in content:
        # High enough to catch `include`, and to leave the user's `excludes` alone.
        if nearest(str(key), ["includes"], cutoff=0.85):
            raise ValueError(f"{path}: unknown option {key!r}. Did you mean 'includes'?")
    for name in includes:
        _collect(find(name, path), find, [*chain, path], layers)
    layers.append((path, content))
    nodes = sum(check_tree(each, str(file), max_nodes=MAX_ALL_NODES) for file, each in layers)
    check_size(f"{(chain or [path])[0]}, with its includes,", nodes=nodes, max_nodes=MAX_ALL_NODES)


def _merge(layers: list[tuple[Path, dict[Any, Any]]]) -> dict[Any, Any]:
    merged: Any = OmegaConf.create(_schema.DEFAULTS)
    for path, content in layers:
        for key, default in _schema.DEFAULTS.items():
            if isinstance(default, dict) and key in content and "${" not in str(content[key]):
                # A heading with nothing under it must not erase the defaults.
                content[key] = as_mapping(content[key], f"{path}: {key}")
        if _replaces_reference(content, below := OmegaConf.to_container(merged)):
            resolve(cast(dict[Any, Any], below))  # for the limits: the merge resolves what it meets
        try:
            merged.merge_with(content)
        except (OmegaConfBaseException, TypeError) as error:
            raise ValueError(
                f"{path} cannot be merged over its includes and the defaults: {error}\n"
                "A key cannot be a list in one file and a mapping in another."
            ) from None
    return cast(dict[Any, Any], OmegaConf.to_container(merged))


def _replaces_reference(upper: Any, lower: Any) -> bool:
    if isinstance(upper, dict) and isinstance(lower, dict):
        return any(_replaces_reference(upper[key], lower[key]) for key in upper.keys() & lower)
    return is_reference(lower)


def _apply_learning_rate(config: dict[Any, Any]) -> None:
    rate = config.get("learning_rate")
    if rate is not None:
        rate = rate if "${" in str(rate) else as_number(rate, "learning_rate")
        apply_overrides(config, ["optimizer.params.lr", rate])
