"""Reading the folders that real DeepSpeed wrote, without DeepSpeed and in one process."""

from .checkpoint import DeepSpeedCheckpoint
from .folder import LATEST, is_deepspeed_folder, tag_folder

__all__ = ["LATEST", "DeepSpeedCheckpoint", "is_deepspeed_folder", "tag_folder"]
