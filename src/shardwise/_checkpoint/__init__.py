"""Checkpoints in torch.distributed.checkpoint's format; docs/checkpoints.md describes them."""
