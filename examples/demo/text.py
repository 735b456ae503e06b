"""Batches of real text. Each depends on its step alone, so a resumed run sees the same ones."""

from pydoc_data.topics import topics

import numpy as np
import torch

HELD_OUT_SEQUENCES = 32


class Text:
    def __init__(self, path, context):
        self.length = context + 1
        held_out = HELD_OUT_SEQUENCES * self.length
        if path is None:
            data = np.frombuffer("\n".join(topics.values()).encode(), dtype=np.uint8)
        else:
            # Mapped, so that a large file costs no memory. numpy cannot map an empty one.
            data = np.memmap(path, dtype=np.uint8, mode="r") if path.stat().st_size else b""
        if len(data) < 2 * held_out:
            raise ValueError(
                f"{path or 'The text'} has {len(data):,} bytes, and the demo needs at least "
                f"{2 * held_out:,}. Give a longer text, or a smaller model_config.gpt.context."
            )
        self._training, self._held_out = data[:-held_out], data[-held_out:]

    def batch(self, seed, step, size):
        generator = np.random.default_rng([seed, step])
        starts = generator.integers(len(self._training) - self.length + 1, size=(size, 1))
        return torch.from_numpy(self._training[starts + np.arange(self.length)].astype(np.int64))

    def held_out(self):
        return torch.from_numpy(self._held_out.astype(np.int64)).view(-1, self.length)
