"""DeepSpeed's folder habits over `shardwise.save_checkpoint` and `load_checkpoint`."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import shardwise
from shardwise import CheckpointError

from ._saved import COUNTERS, LATEST, is_deepspeed_folder, no_checkpoint, tag_folder

# The core's checkpoint modules are imported on first use, as torch's take long to import.
if TYPE_CHECKING:
    from shardwise._checkpoint.team import Team

    from ._engine import DeepSpeedEngine

_log = logging.getLogger("shardwise")


@dataclass(frozen=True)
class Wanted:
    """Which parts of a checkpoint to load besides the model, and how."""

    strict: bool
    optimizer: bool
    scheduler: bool
    counters: bool
    custom_load_fn: Callable[..., Any] | None


def _team(engine: "DeepSpeedEngine", operation: str) -> "Team":
    from shardwise._checkpoint.team import Team

    return Team(operation, engine.data_parallel_group, engine.device, None)


def save(
    engine: "DeepSpeedEngine",
    save_dir: str | os.PathLike[str],
    tag: str,
    client_state: Mapping[str, Any] | None,
    save_latest: bool,
    exclude_frozen: bool,
) -> None:
    from shardwise._checkpoint.folder import local_path, write_atomically

    if not tag or tag != tag.strip() or tag == LATEST:
        raise ValueError(
            f"{tag!r} cannot be a tag: it names a folder, and the file {LATEST!r} holds that name. "
            "Choose another, such as 'last'."
        )
    root = local_path(save_dir)
    extra = {
        **{name: getattr(engine, name) for name in COUNTERS},
        "lr_scheduler": None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict(),
        "loss_scaler": engine.optimizer.loss_scaler.state_dict() if engine.optimizer else {},
        "client_state": dict(client_state or {}),
    }
    shardwise.save_checkpoint(
        root / tag,
        model=engine.module,
        optimizer=engine.optimizer,
        extra=extra,
        exclude_frozen=exclude_frozen,
        process_group=engine.data_parallel_group,
    )
    team = _team(engine, "save_checkpoint")
    with team.together():
        if save_latest and team.rank == 0:
            with write_atomically(root / LATEST) as file:
                file.write_text(tag, "utf-8")


def load(
    engine: "DeepSpeedEngine", load_dir: str | os.PathLike[str], tag: object, wanted: Wanted
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    from shardwise._checkpoint.reader import is_checkpoint

    from ._resume import Resumption

    team = _team(engine, "load_checkpoint")
    with team.together():
        folder = _find(Path(load_dir).expanduser(), tag)
    if len(set(found := team.gather(folder and folder.name))) > 1:
        raise CheckpointError(
            f"The ranks found different tags in {load_dir}: {found}. All must load one tag from a "
            "file system that they share."
        )
    if folder is None:
        if team.rank == 0:
            _log.warning(
                "Nothing was loaded: %s has no %r file, and no tag was given.", load_dir, LATEST
            )
        return None, None
    lacks_rates = False
    if is_checkpoint(folder):
        extra = _load_own(engine, team, folder, wanted)
    else:
        with team.together():
            resumption = Resumption(engine, folder, wanted)
            extra = resumption.extra
            _check_scheduler(engine, folder, extra, wanted)
        resumption.run(team)
        lacks_rates = resumption.lacks_rates
    _restore_progress(engine, extra, wanted)
    if lacks_rates and wanted.scheduler and hasattr(engine.lr_scheduler, "last_batch_iteration"):
        engine.lr_scheduler.step(engine.lr_scheduler.last_batch_iteration)
    return str(folder), extra.get("client_state", {})


def _find(root: Path, tag: object) -> Path | None:
    from shardwise._checkpoint.reader import is_checkpoint

    folder = tag_folder(root, tag)
    if is_checkpoint(folder) or is_deepspeed_folder(folder):
        return folder
    if tag is None and folder == root:
        return None
    raise no_checkpoint(folder)


def _load_own(
    engine: "DeepSpeedEngine", team: "Team", folder: Path, wanted: Wanted
) -> dict[str, Any]:
    from shardwise._checkpoint.reader import Checkpoint

    with team.together():
        checkpoint = Checkpoint(folder, team.rank, team.size)
        _check_scheduler(engine, folder, checkpoint.extra(), wanted)
        if wanted.custom_load_fn is not None:
            checkpoint.verify()
            state = {
                name: checkpoint.read(("model", name)) for name in checkpoint.manifest["model"]
            }
            wanted.custom_load_fn(src=state, dst=engine.module)
    return shardwise.load_checkpoint(
        folder,
        model=engine.module if wanted.custom_load_fn is None else None,
        optimizer=engine.optimizer if wanted.optimizer else None,
        strict=wanted.strict,
        random_state=False,  # DeepSpeed's scripts seed, or restore the generators, themselves
        process_group=engine.data_parallel_group,
    )


def _check_scheduler(
    engine: "DeepSpeedEngine", folder: Path, extra: Mapping[str, Any], wanted: Wanted
) -> None:
    """torch's schedulers adopt any dict in silence, so one of another kind must be caught here."""
    if not wanted.scheduler or engine.lr_scheduler is None:
        return
    saved, live = extra.get("lr_scheduler"), engine.lr_scheduler.state_dict()
    both_dicts = isinstance(saved, Mapping) and isinstance(live, Mapping)
    if saved is None or (both_dicts and live and not live.keys() & saved.keys()):
        raise CheckpointError(
            f"{folder} has no state of a {type(engine.lr_scheduler).__name__}. To start the "
            "schedule anew, pass load_lr_scheduler_states=False."
        )


def _restore_progress(engine: "DeepSpeedEngine", extra: Mapping[str, Any], wanted: Wanted) -> None:
    if wanted.scheduler and engine.lr_scheduler is not None:
        engine.lr_scheduler.load_state_dict(extra["lr_scheduler"])
    if not wanted.counters:
        return
    if engine.optimizer is not None:
        engine.optimizer.loss_scaler.load_state_dict(extra.get("loss_scaler", {}))
    engine.global_steps = extra.get("global_steps", 0)
    engine.skipped_steps = extra.get("skipped_steps", 0)
    samples = engine.global_steps * engine.train_batch_size()
    engine.global_samples = extra.get("global_samples", samples)


def write_weights(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    from shardwise._checkpoint.folder import write_atomically

    file = Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(file) as partial, partial.open("wb") as stream:
        torch.save(state, stream)
