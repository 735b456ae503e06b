"""The verdicts on a config whose "auto" values Hugging Face's Trainer may fill in."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from . import values
from .keys import GATHER_ON_SAVE, OFFLOAD_OPTIMIZER, OFFLOAD_PARAMETERS, STAGE
from .review import MICRO, STEPS, TOTAL, Review, Verdict
from .source import without_notes

_ZERO = "zero_optimization"
_CLIPPING = "gradient_clipping"
_TOTAL_STEPS = "scheduler.params.total_num_steps"
_BY_ACCELERATE = "unless `accelerate launch` says otherwise"

# transformers fills in the first group, and accelerate the second.
FILLED = {
    TOTAL: "per_device_train_batch_size x gradient_accumulation_steps x ranks",
    MICRO: "per_device_train_batch_size",
    STEPS: "gradient_accumulation_steps",
    _CLIPPING: "max_grad_norm",
    "fp16.enabled": "fp16 or fp16_full_eval",
    "bf16.enabled": "bf16 or bf16_full_eval",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas": "adam_beta1 and adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_min_lr": "0",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    _TOTAL_STEPS: "max_steps, or the steps in num_train_epochs",
    **dict.fromkeys(
        [
            f"{_ZERO}.reduce_bucket_size",
            f"{_ZERO}.stage3_prefetch_bucket_size",
            f"{_ZERO}.stage3_param_persistence_threshold",
        ],
        "a figure from the model's hidden_size",
    ),
} | {
    STAGE: f"2, {_BY_ACCELERATE}",
    GATHER_ON_SAVE: f"false, {_BY_ACCELERATE}",
    **dict.fromkeys(
        [
            OFFLOAD_OPTIMIZER,
            OFFLOAD_PARAMETERS,
            f"{_ZERO}.offload_optimizer.nvme_path",
            f"{_ZERO}.offload_param.nvme_path",
        ],
        f'"none", {_BY_ACCELERATE}',
    ),
}
# Values to check in place of "auto". For the other keys, the default serves.
_STAND_INS = {STAGE: 2, _TOTAL_STEPS: 10**9}


def verdicts_with_trainer(
    config: Mapping[str, Any], world_size: int | None, on_gpu: bool
) -> list[Verdict]:
    """Judge each key of a config that Hugging Face's Trainer may fill in.

    A config that only the Trainer can complete is held to the Trainer's rules. Any other keeps the
    verdicts of `initialize`, with a remark where the Trainer would differ.
    """
    config = without_notes(config)
    autos = dict(_autos(config))
    filled = [path for path, value in autos.items() if path in FILLED and value == "auto"]
    alone, completed = (
        {verdict.path: verdict for verdict in Review(each, world_size, on_gpu).verdicts}
        for each in (config, _completed(config, filled))
    )
    needs_trainer = any(_refuses(alone, path) and not _refuses(completed, path) for path in filled)
    verdicts = completed if needs_trainer else alone
    if MICRO not in config:
        verdicts.pop(MICRO, None)  # `_completed` made this key up
    for path, value in autos.items():
        if _refuses(verdicts, path):
            continue
        verdict = replace(verdicts.get(path, Verdict(path, value, "hint")), value=value)
        if path in filled:
            remark = f"The Trainer fills in {FILLED[path]}."
        else:
            fix = 'Write exactly "auto".' if path in FILLED else "Give a value, or remove it."
            remark = f"Nothing fills it in, so the Trainer fails. {fix}"
            verdict = replace(verdict, kind="refused") if needs_trainer else verdict
        is_moot = needs_trainer and verdict.kind != "hint"
        verdicts[path] = replace(
            verdict, reason=remark if is_moot else f"{verdict.reason} {remark}".strip()
        )
    if filled and _CLIPPING not in config:
        reason = "It is absent, so the limit is 1.0 if the Trainer's max_grad_norm is 0."
        verdicts[_CLIPPING] = Verdict(_CLIPPING, None, "honoured", f'{reason} "auto" follows it.')
    if needs_trainer and not isinstance(config.get(_ZERO), Mapping):
        reason = 'The Trainer needs this block, as in {"stage": 0}.'
        verdicts[_ZERO] = Verdict(_ZERO, config.get(_ZERO), "refused", reason)
    return list(verdicts.values())


def _refuses(verdicts: Mapping[str, Verdict], path: str) -> bool:
    return path in verdicts and verdicts[path].kind == "refused"


def _autos(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values that accelerate would look at, or that are meant as "auto" for the Trainer."""
    for name, value in block.items():
        path = f"{prefix}{name}"
        if "." in str(name):
            continue
        if isinstance(value, Mapping):
            yield from _autos(value, f"{path}.")
        elif values.is_auto(value) and (value == "auto" or path in FILLED):
            yield path, value


def _completed(config: Mapping[str, Any], filled: list[str]) -> dict[str, Any]:
    completed = without_notes(config)  # a copy of every block
    for path in _STAND_INS.keys() & filled:
        *outer, name = path.split(".")
        block = completed
        for each in outer:
            block = block[each]
        block[name] = _STAND_INS[path]
    sizes = [config.get(TOTAL), config.get(MICRO)]
    if {TOTAL, MICRO} & {*filled} and all(size is None or values.is_auto(size) for size in sizes):
        completed[MICRO] = 1
    return completed
