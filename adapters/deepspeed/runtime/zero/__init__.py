"""Stands in for `deepspeed.runtime.zero`."""

from ..._left_out import explain_missing
from . import offload_config, partition_parameters

__all__ = ["offload_config", "partition_parameters"]
explain_missing(__name__)
