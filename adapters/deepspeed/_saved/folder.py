"""DeepSpeed's folder layout: a sub-folder for each tag, and a file that names the latest."""

import os
import re
from pathlib import Path
from typing import Any

from shardwise import CheckpointError
from shardwise.integration import locate

LATEST = "latest"
MODEL_FILES = "*_model_states.pt"
OPTIMIZER_FILES = "*_optim_states.pt"


def as_given(path: str | os.PathLike[str]) -> Any:
    """A URL, or a path that stays relative if it was."""
    found = locate(os.fspath(path) or ".")
    return found if "://" in os.fspath(path) else Path(path).expanduser()


def tag_folder(path: str | os.PathLike[str], tag: object = None) -> Any:
    """The folder of `tag`, or else of the latest tag, or else `path` itself."""
    root = as_given(path)
    latest = root / LATEST
    if tag is None and latest.is_file():
        tag = latest.read_bytes().decode("utf-8-sig", errors="replace").strip()
        if not tag or not tag.isprintable():
            raise CheckpointError(f"{latest} should name a tag, but is empty or damaged.")
    return root if tag is None else root / str(tag)


def is_deepspeed_folder(folder: str | os.PathLike[str]) -> bool:
    """Whether real DeepSpeed saved into this tag's folder."""
    return any(any(as_given(folder).glob(pattern)) for pattern in (MODEL_FILES, OPTIMIZER_FILES))


def no_checkpoint(folder: Path) -> FileNotFoundError:
    home = folder if folder.is_dir() else folder.parent
    tags = sorted(child.name for child in home.glob("[!.]*") if child.is_dir())
    # A long run leaves hundreds of tags; eight fit in a message.
    others = f" The folders in {home} are {', '.join(tags[-8:])}; pass one as tag." if tags else ""
    return FileNotFoundError(f"There is no checkpoint in {folder}.{others}")


def files_by_rank(folder: Path, pattern: str) -> dict[int, Path]:
    """Find each rank's file. Raises on the files of any parallelism other than ZeRO."""
    found: dict[int, Path] = {}
    for file in folder.glob(pattern):
        match = re.fullmatch(r"(?:bf16_)?(?:zero_pp_rank_(\d+)_?)?mp_rank_00_\w+\.pt", file.name)
        if match is None:
            raise CheckpointError(
                f"{file} belongs to a tensor-, pipeline- or expert-parallel run, which cannot be "
                "read. Merge it with DeepSpeed's own tools first."
            )
        rank = int(match[1] or 0)
        if rank in found:
            raise CheckpointError(
                f"{folder} has both {found[rank].name} and {file.name}, so two different runs "
                "saved under this tag. Remove the older run's files."
            )
        found[rank] = file
    return found
