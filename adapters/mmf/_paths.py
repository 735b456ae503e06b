"""Where a config file and its includes are looked for."""

import importlib.util
import os
import warnings
from pathlib import Path

_MARK = Path("configs", "defaults.yaml")  # MMF's root has this file


def mmf_root(config: Path | None = None) -> Path | None:
    """The folder of the `mmf` package, from which MMF's includes start.

    It is that of the clone which holds `config`, or else of the installed MMF.
    """
    # Links are not followed: a copy of MMF may link to configs that are kept elsewhere.
    around = Path(os.path.abspath(config)).parents if config else ()
    for folder in [*(each / "mmf" for each in around), *_installed()]:
        if (folder / _MARK).is_file():
            return folder
    return None


def find_config(name: str, include_root: Path | None) -> Path:
    root = mmf_root()
    folders = [Path(), include_root, root and root.parent, root]
    return _find(name, folders, "The config file")


def find_include(name: str, includer: Path, include_root: Path | None, root: Path | None) -> Path:
    found = _find(name, [include_root, includer.parent, root], f"{includer}: the include")
    # MMF tries its root first. Here, installing MMF must not change what a config means.
    if (
        include_root is None
        and root
        and (root / name).is_file()
        and not found.samefile(root / name)
    ):
        warnings.warn(
            f"{includer}: the include {name!r} is read from {found}, but MMF would read "
            f"{root / name}. To choose, pass the folder that it starts from as include_root.",
            stacklevel=2,
        )
    return found


def _installed() -> list[Path]:
    try:
        # Importing MMF would take seconds, and all its dependencies.
        spec = importlib.util.find_spec("mmf")
    except ValueError:  # a stand-in for it in `sys.modules`
        return []
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _find(name: str, folders: list[Path | None], what: str) -> Path:
    candidates = dict.fromkeys(folder / Path(name).expanduser() for folder in folders if folder)
    for candidate in candidates:
        if candidate.exists() and not candidate.is_dir():
            return candidate
    tried = ", ".join(str(candidate.absolute()) for candidate in candidates)
    raise FileNotFoundError(
        f"{what} {name!r} was not found. There is no file at: {tried}. "
        "Correct the path, or pass the folder that it starts from as include_root."
    )
