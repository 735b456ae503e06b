"""The models that are measured. Called with no tokens, each returns the sum of its weights."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, POSITIONS, TOKENS_A_RANK, HEAD_WIDTH = 8192, 512, 64, 64


def _sum_of(params: Iterable[Tensor]) -> Tensor:
    return torch.stack([param.sum() for param in params]).sum()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.projection, self.mlp_norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor, only_sum: bool) -> Tensor:
        if only_sum:
            return hidden + _sum_of(self.parameters())
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, -1, HEAD_WIDTH))
        attended = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(functional.gelu(self.up(self.mlp_norm(hidden))))


class GPT(nn.Module):
    def __init__(
        self,
        blocks: int = 12,
        width: int = 512,
        vocabulary: int = VOCABULARY,
        positions: int = POSITIONS,
    ) -> None:
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(vocabulary, width),
            nn.Embedding(positions, width),
        )
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            hidden = _sum_of([self.tokens.weight, self.positions.weight])
        else:
            places = torch.arange(tokens.shape[1] - 1, device=tokens.device)
            hidden = self.tokens(tokens[:, :-1]) + self.positions(places)
        for block in self.blocks:
            hidden = block(hidden, tokens is None)
        if tokens is None:
            return hidden + _sum_of([*self.norm.parameters(), self.head.weight])
        logits = self.head(self.norm(hidden))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Tensors(nn.Module):
    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(size) for _ in range(count))

    def forward(self, tokens: None) -> Tensor:
        return _sum_of(self.parameters())


@dataclass(frozen=True)
class Workload:
    """The GPT, unless `tensors` gives a count and a size."""

    trains: bool = False
    tensors: tuple[int, int] | None = None
    blocks: int = 12
    # To train, a multiple of HEAD_WIDTH.
    width: int = 512

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        model = GPT(self.blocks, self.width) if self.tensors is None else Tensors(*self.tensors)
        return model.to(device)

    def batch(self, step: int, rank: int, device: torch.device) -> Tensor | None:
        if not self.trains:
            return None
        generator = torch.Generator().manual_seed(1000 * step + rank)
        return torch.randint(VOCABULARY, (1, TOKENS_A_RANK + 1), generator=generator).to(device)


def gpt2_shapes(blocks: int = 12) -> list[tuple[int, ...]]:
    width = 768
    norm = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*norm, *norm, *linears, *((outputs,) for _, outputs in linears)]
    return [(50257, width), (1024, width), *block * blocks, *norm]


def gpt_1_4b_shapes() -> list[tuple[int, ...]]:
    width, vocabulary = 2048, 50304
    norm = [(width,), (width,)]
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*norm, *norm, *linears, *((outputs,) for outputs, _ in linears)]
    return [(vocabulary, width), (1024, width), *block * 24, *norm, (vocabulary, width)]


def llama_7b_shapes() -> list[tuple[int, ...]]:
    width, hidden = 4096, 11008
    block = [*[(width, width)] * 4, *[(hidden, width)] * 3, (width,), (width,)]
    return [(32000, width), *block * 32, (width,), (32000, width)]
