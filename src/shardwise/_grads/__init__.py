"""Gradients: from autograd's hooks through the reduce-scatter to the shards, and `p.grad`."""
