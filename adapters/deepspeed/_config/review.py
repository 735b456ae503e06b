"""One walk over a config, which gives both the verdict on each key and the values to use."""

import json
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from . import components, unknown, values
from .components import REQUIRED, Component
from .keys import (
    GROUP_SIZE,
    KEYS,
    MODULE_APPLY,
    OFFLOAD_GRADIENTS,
    STAGE,
    Block,
    Key,
    Kind,
    hint,
    honoured,
    walk,
)
from .source import DeepSpeedConfigError, without_notes

TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"

_LOOK_UP: dict[str, Callable[[Any, Mapping[str, Any]], tuple[Component, dict[str, Key]]]] = {
    "optimizer": components.optimizer_named,
    "scheduler": components.scheduler_named,
}
_ALL_KEYS = {path: key for path, key in walk(KEYS) if isinstance(key, Key)}
_NO_DEFAULT = 'It has no default, and only Hugging Face\'s Trainer fills in "auto". Give a value.'


@dataclass(frozen=True)
class Verdict:
    """What becomes of one key. `path` is dotted, as in "zero_optimization.stage"."""

    path: str
    value: Any
    kind: Kind
    reason: str = ""

    def __str__(self) -> str:
        is_plain = self.value is not None and not isinstance(self.value, Mapping)
        shown = f" = {json.dumps(self.value, default=str):.200}" if is_plain else ""
        return f"{self.path}{shown}: {self.reason or self.kind}"


class Review:
    """The verdicts on one config, and the values and components that follow from it.

    `values` has every honoured key by its path, with the default where the config is silent.

    `replaced` names the blocks that an object passed to `initialize` wins over.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        world_size: int | None,
        on_gpu: bool,
        replaced: Collection[str] = (),
    ) -> None:
        config = without_notes(config)
        self._on_gpu = on_gpu
        self._unknown_count = 0
        self._component_keys = {name: _keys_of(name, config.get(name)) for name in _LOOK_UP}
        self._verdicts: dict[str, Verdict] = {}
        self._stated: set[str] = set()  # the keys whose value in `values` is the config's
        self.values = {path: key.default for path, key in _ALL_KEYS.items()}
        self.components: dict[str, Component] = {}
        for name, value in config.items():
            if name in replaced:
                self._judge(name, value, "hint", f"The {name} passed to initialize() replaces it.")
            elif name in _LOOK_UP:
                self._read_component(name, value)
            elif name == "zero_optimization" and isinstance(value, bool):
                self.values[STAGE] = int(value)
                self._judge(name, value, "honoured", f"It means stage {int(value)}.")
            else:
                self._read_block("", {name: value}, KEYS)
        self._settle_batch_sizes(world_size)
        self._settle_precision(config)
        self._settle_sharding(world_size)

    @property
    def verdicts(self) -> list[Verdict]:
        return list(self._verdicts.values())

    @property
    def dtype(self) -> torch.dtype | None:
        """What the parameters are cast to; None leaves them as they are."""
        is_bf16 = self.values["bf16.enabled"]
        return torch.float16 if self.values["fp16.enabled"] else torch.bfloat16 if is_bf16 else None

    def _judge(self, path: str, value: Any, kind: Kind, reason: str = "") -> None:
        self._verdicts[path] = Verdict(path, value, kind, reason)

    def _refuse(self, path: str, reason: str) -> None:
        earlier = self._verdicts.get(path)
        self._judge(path, earlier.value if earlier else None, "refused", reason)

    def _refused(self, prefix: str) -> bool:
        return any(v.kind == "refused" and v.path.startswith(prefix) for v in self.verdicts)

    def _read_block(self, prefix: str, block: Mapping[str, Any], keys: Block) -> None:
        for name, value in block.items():
            path = f"{prefix}{name}"
            key = keys.get(name)
            if key is None:
                self._read_unknown(str(name), value, prefix, keys)
            elif isinstance(key, Key):
                self._read_key(path, value, key)
            elif isinstance(value, Mapping):
                self._read_block(f"{path}.", value, key)
            elif value is None or values.is_auto(value):
                self._judge(path, value, "honoured", "The block's defaults apply.")
            else:
                example = f'{{"{next(iter(key))}": ...}}'
                self._judge(path, value, "refused", f"It must be a block, as in {example}.")

    def _read_unknown(self, name: str, value: Any, prefix: str, keys: Block) -> None:
        self._unknown_count += 1
        if self._unknown_count > unknown.MAX_UNKNOWN:
            raise DeepSpeedConfigError(
                f"The DeepSpeed config is past the limit of {unknown.MAX_UNKNOWN} unknown keys, "
                f"such as {prefix + name!r:.60}. Is it the right file?"
            )
        # In quotes, so that a dotted name is not taken for the nested key, which may be there too.
        path = prefix + (repr(name) if "." in name else name)
        self._judge(path, value, *unknown.judge(name, value, prefix, keys, self._component_keys))

    def _read_key(self, path: str, value: Any, key: Key) -> None:
        if path == "gradient_clipping" and value is None:
            self.values[path] = 0.0
            self._judge(path, value, "honoured", "Gradients are not clipped.")
        elif value is not None and not values.is_auto(value):
            try:
                result = key.read(value)
                refusal = key.refusal(result) or (self._on_gpu and key.gpu_refusal(result))
            except ValueError as error:
                refusal = str(error)
            else:
                # The stage may come later, and lift the refusal.
                if not refusal or key.needs_stage_3:
                    self.values[path] = result
                    self._stated.add(path)
            self._judge(path, value, "refused" if refusal else key.kind, refusal or key.reason)
        elif key.default is REQUIRED:
            self._judge(path, value, "refused", _NO_DEFAULT if value else "It needs a value.")
        elif key.kind == "hint":
            self._judge(path, value, "hint", key.reason)
        else:
            shown = "" if key.default is None else f", {json.dumps(key.default, default=str)}"
            self._judge(path, value, "honoured", f"It takes the default{shown}.")

    def _read_component(self, name: str, block: Any) -> None:
        if block is None or block == {}:
            self._judge(name, block, "honoured", f"No {name} is built.")
            return
        if not isinstance(block, Mapping):
            self._judge(name, block, "refused", 'It must be a block, with "type" and "params".')
            return
        params = block.get("params") or {}
        kind = block.get("type")
        try:
            if kind is None or values.is_auto(kind):
                raise ValueError(f"It must name the {name}.")
            component, keys = _LOOK_UP[name](kind, params if isinstance(params, Mapping) else {})
        except ValueError as error:
            self._judge(f"{name}.type", kind, "refused", str(error))
            return
        outer = {"type": honoured(values.anything), "legacy_fusion": hint("It picks a kernel.")}
        self._read_block(f"{name}.", block, {**outer, "params": keys})
        prefix = f"{name}.params."
        for argument, key in keys.items():
            if key.default is REQUIRED and prefix + argument not in self._verdicts:
                self._refuse(prefix + argument, f"{component.name} needs it.")
        chosen = {
            argument: self.values[prefix + argument]
            for argument, key in keys.items()
            if key.kind == "honoured" and prefix + argument in self.values
        }
        self.components[name] = replace(component, params=chosen)
        if not self._refused(f"{name}.") and (error_text := _trial(name, self.components[name])):
            self._judge(f"{name}.params", params, "refused", error_text)

    def _settle_batch_sizes(self, world_size: int | None) -> None:
        if any(self._refused(path) for path in (TOTAL, MICRO, STEPS)):
            return
        total, micro, steps = (self.values[path] for path in (TOTAL, MICRO, STEPS))
        if total is None and micro is None:
            given = [path for path in (TOTAL, MICRO) if path in self._verdicts]
            for path in given:
                self._refuse(path, f"{_NO_DEFAULT} One of the two batch sizes is enough.")
            if not given:
                self._refuse(TOTAL, f"Either it or {MICRO} must be given.")
            return
        ranks = world_size or 1
        if micro is None:
            micro = total // (ranks * (steps or 1))
        if steps is None:
            steps = total // (ranks * micro) if total and micro else 1
        if total is None:
            total = micro * steps * ranks
        product = micro * steps * ranks
        if not (total == product if world_size else product and total % product == 0):
            factors = " x ".join(
                f"{path} ({self.values[path] or 'any'})" for path in (MICRO, STEPS)
            )
            self._refuse(
                TOTAL,
                f"It must equal {factors} x ranks ({world_size or 'any'}). "
                f"Change it, or give only {MICRO} and {STEPS}.",
            )
            return
        for path, size in ((TOTAL, total), (MICRO, micro), (STEPS, steps)):
            if path in self._verdicts and self.values[path] is None:
                reason = f"It follows from the others{f': {size}' if world_size else ''}."
                self._verdicts[path] = replace(self._verdicts[path], reason=reason)
            self.values[path] = size

    def _settle_precision(self, config: Mapping[str, Any]) -> None:
        if config.get("bfloat16") is not None and config.get("bf16") is not None:
            self._judge("bfloat16", config["bfloat16"], "refused", 'It repeats "bf16". Keep one.')
        elif config.get("bfloat16") is not None:
            for name in ("enabled", "check_grad_overflow"):
                self.values[f"bf16.{name}"] = self.values[f"bfloat16.{name}"]
        if self.values["fp16.enabled"] and self.values["bf16.enabled"]:
            self._refuse("fp16.enabled", "bf16 is enabled too. Keep one of the two.")
        # 2**127 is the largest power of two in fp32.
        if self.values["fp16.initial_scale_power"] > 127:
            self._refuse("fp16.initial_scale_power", "It is the scale's exponent: 16 means 65536.")
        dtype = self.dtype or torch.float32
        if self.values["data_types.param_dtype"] not in (None, dtype):
            self._refuse("data_types.param_dtype", 'It must agree with the "fp16" or "bf16" block.')
        if self.values["data_types.grad_accum_dtype"] not in (None, dtype, torch.float32):
            self._refuse("data_types.grad_accum_dtype", 'It must be "fp32" or the model\'s type.')
        if self.values["torch_autocast.dtype"] == torch.float32:
            self._refuse("torch_autocast.dtype", 'It must be "fp16" or "bf16".')

    def _settle_sharding(self, world_size: int | None) -> None:
        """Turn stage 3's keys into hints at lower stages, and merge the spellings of one key."""
        spelled: dict[str, str] = {}
        given = dict(self.values)
        for path, key in _ALL_KEYS.items():
            if path not in self._stated:
                continue
            if key.needs_stage_3 and self.values[STAGE] != 3:
                self.values[path] = key.default
                subject = "It" if path.startswith("shardwise.") else "As in DeepSpeed, it"
                reason = f"{subject} acts only at stage 3."
                self._judge(path, self._verdicts[path].value, "hint", reason)
            elif given[path] is not None:
                meant = key.means or path
                first = spelled.setdefault(meant, path)
                if given[first] != given[path]:
                    self._refuse(path, f"It contradicts {first}. Keep one.")
                self.values[meant] = given[path]
        size = self.values[GROUP_SIZE]
        if size and world_size and world_size % size:
            self._refuse(spelled[GROUP_SIZE], f"It must divide the number of ranks ({world_size}).")
        if self.values[STAGE] == 3 and self.values["shardwise.gather_dtype"]:
            self._refuse("shardwise.gather_dtype", 'At stage 3, enable "bf16" or "fp16" instead.')
        if self.values[STAGE] == 0 and self.values[OFFLOAD_GRADIENTS]:
            self._refuse(OFFLOAD_GRADIENTS, "Stage 0 shards no gradients. Use stage 1, 2 or 3.")
        if not self.values[MODULE_APPLY]:
            self._refuse(MODULE_APPLY, "Module.apply always reaches the whole weights. Remove it.")


def _keys_of(name: str, block: Any) -> Block:
    """The keys of the configured optimizer or scheduler, to recognise one in the wrong block."""
    try:
        _, keys = _LOOK_UP[name](block["type"], {})
    except (ValueError, LookupError, TypeError):
        keys = {}
    params = {argument: key for argument, key in keys.items() if key.kind == "honoured"}
    return {"type": honoured(values.anything), "params": params}


def _trial(name: str, component: Component) -> str | None:
    """Build the component on a toy parameter, and return its constructor's complaint, if any."""
    per_group = [
        v for k, v in component.params.items() if isinstance(v, list) and k != "milestones"
    ]
    count = max([1, *map(len, per_group)])
    groups = [{"params": [torch.zeros(1, 1, device="cpu")]} for _ in range(count)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            component.build(groups if name == "optimizer" else torch.optim.Adam(groups))
    except (ValueError, TypeError, RuntimeError, KeyError, ArithmeticError) as error:
        return f"{component.name} rejects these: {str(error).rstrip('.')}."
    return None
