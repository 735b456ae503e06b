"""Stands in for `deepspeed.runtime.sequence_parallel.ulysses_sp`."""

from typing import Any

from ..._left_out import explain_missing

__all__ = ["UlyssesSPAttentionHF"]
explain_missing(__name__)

_REFUSAL = "Sequence parallelism is not supported. Set its size to 1, or use DeepSpeed."


class UlyssesSPAttentionHF:
    """The switch of sequence parallelism, which open-instruct calls even to leave it off."""

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str,
        sequence_parallel_size: int,
        micro_batch_size: int,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> None:
        """With a size of 1, do nothing and return None as the `mpu`, as DeepSpeed does."""
        if sequence_parallel_size != 1:
            raise NotImplementedError(_REFUSAL)


class UlyssesSPDataLoaderAdapter:
    """A refusal, which Accelerate must be able to import to get as far as the one above."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(_REFUSAL)
