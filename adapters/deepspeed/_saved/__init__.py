"""Reading the folders that real DeepSpeed wrote, without DeepSpeed and in one process."""

from .checkpoint import COUNTERS, DeepSpeedCheckpoint
from .folder import LATEST, is_deepspeed_folder, no_checkpoint, tag_folder

__all__ = [
    "COUNTERS",
    "LATEST",
    "DeepSpeedCheckpoint",
    "is_deepspeed_folder",
    "no_checkpoint",
    "tag_folder",
]
