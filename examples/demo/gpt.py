"""A small GPT that predicts the next byte."""

import torch
from torch import nn
from torch.nn import functional

BYTES = 256


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        projected = self.query_key_value(self.attention_norm(x))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers, width, heads, context):
        super().__init__()
        if width % heads:
            raise ValueError(f"The width ({width}) must be a multiple of the heads ({heads}).")
        self.byte_embedding = nn.Embedding(BYTES, width)
        self.position_embedding = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, sequences):
        """The mean loss of predicting each byte from those before it."""
        inputs, targets = sequences[:, :-1], sequences[:, 1:]
        x = self.byte_embedding(inputs) + self.position_embedding[: inputs.shape[1]]
        return functional.cross_entropy(self.head(self.blocks(x)).flatten(0, 1), targets.flatten())

    def get_optimizer_parameters(self, config):
        """`build_optimizer` calls this: only matrices get weight decay."""
        return [
            {"params": [p for p in self.parameters() if p.ndim > 1]},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
