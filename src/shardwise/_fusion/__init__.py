"""Stepping many small tensors as a few flat ones, in one process. Nothing is sharded."""
