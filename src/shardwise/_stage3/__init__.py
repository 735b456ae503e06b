"""Stage 3: weights that lie in shards, and are whole only while something uses them."""
