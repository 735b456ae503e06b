"""Stage 3: weights that are sharded, and gathered a block at a time for forward and backward."""
