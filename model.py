"""The decoder. Each layer is handed its attention as a function, and knows no mask or kernel.

The defaults are Qwen3's, with a ReLU-squared MLP. configs/gpt2_switches.yaml gives GPT-2.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ops
from config import Config

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on (B, T, heads, head_dim)
Rotation = tuple[Tensor, Tensor]
ROPE_BASE = 10_000.0


def matrix(rows: int, columns: int) -> nn.Parameter:
    """Left unfilled: GPT.initialise or a checkpoint gives the values."""
    return nn.Parameter(torch.empty(rows, columns))


def make_norm(cfg: Config) -> nn.Module:
    if cfg.norm == "layer":
        return nn.LayerNorm(cfg.n_embd, bias=cfg.bias)
    return RMSNorm(cfg.n_embd)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = matrix(outputs, inputs)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype != torch.float32:  # for sampling, these alone are cast to 16 bits
            x = x.to(self.weight.dtype)
        return ops.linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight)


def rotation(positions: Tensor, head_dim: int) -> Rotation:
    """RoPE's cosines and signed sines, (B, T, 1, head_dim)."""
    rates = torch.logspace(0, 2 / head_dim - 1, head_dim // 2, ROPE_BASE, device=positions.device)
    angles = positions[:, :, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


class SelfAttention(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.heads = [cfg.n_head, cfg.kv_heads, cfg.kv_heads]
        self.qkv = Linear(cfg.n_embd, sum(self.heads) * cfg.head_dim, cfg.bias)
        self.q_norm = RMSNorm(cfg.head_dim) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(cfg.head_dim) if cfg.qk_norm else nn.Identity()
        self.out = Linear(cfg.n_embd, cfg.n_embd, cfg.bias)

    def forward(self, x: Tensor, rope: Rotation | None, attend: Attend) -> Tensor:
        B, T, _ = x.shape
        q, k, v = self.qkv(x).view(B, T, sum(self.heads), -1).split(self.heads, dim=2)
        q, k = self.q_norm(q), self.k_norm(k)
        if rope is not None:
            q, k = ops.rotate(q, *rope), ops.rotate(k, *rope)
        # Norms and RoPE work in float32, and the flash kernel ignores autocast.
        y = attend(q.to(v.dtype), k.to(v.dtype), v)
        return self.out(y.reshape(B, T, -1))


class MLP(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.gelu = cfg.activation == "gelu"
        self.up = Linear(cfg.n_embd, 4 * cfg.n_embd, cfg.bias)
        self.out = Linear(4 * cfg.n_embd, cfg.n_embd, cfg.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.out(F.gelu(x, approximate="tanh") if self.gelu else ops.relu_squared(x))


class Block(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.attn_norm, self.attn = make_norm(cfg), SelfAttention(cfg)
        self.mlp_norm, self.mlp = make_norm(cfg), MLP(cfg)
        self.dropout = cfg.dropout

    def forward(self, x: Tensor, rope: Rotation | None, attend: Attend) -> Tensor:
        x = x + F.dropout(self.attn(self.attn_norm(x), rope, attend), self.dropout, self.training)
        return x + F.dropout(self.mlp(self.mlp_norm(x)), self.dropout, self.training)


class GPT(nn.Module):
    def __init__(self, cfg: Config, vocab_size: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.token_embedding = matrix(vocab_size, cfg.n_embd)
        self.position_embedding = None if cfg.rope else matrix(cfg.block_size, cfg.n_embd)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.n_layer))
        self.norm = make_norm(cfg)
        self.head = None if cfg.tie_embeddings else matrix(vocab_size, cfg.n_embd)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Every block starts as the identity, and an untied head as the uniform distribution."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if name == "head" or name.endswith("out.weight"):
                weight.zero_()
            elif name.endswith("embedding"):
                weight.normal_(std=0.02 if self.head is None else 1.0, generator=generator)
            elif weight.ndim == 2:
                weight.normal_(std=(3 * weight.shape[1]) ** -0.5, generator=generator)

    @property
    def head_weight(self) -> Tensor:
        return self.token_embedding if self.head is None else self.head

    def forward(self, tokens: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        """(B, T) tokens and positions to (B, T, n_embd) states, with one `attend` per layer."""
        x, rope = F.embedding(tokens, self.token_embedding), None
        if self.position_embedding is None:
            rope = rotation(positions, self.cfg.head_dim)
        else:
            x = x + F.embedding(positions, self.position_embedding)
        x = F.dropout(x, self.cfg.dropout, self.training)
        for block, attend in zip(self.blocks, attends):
            x = block(x, rope, attend)
        return self.norm(x)

    def logits(self, states: Tensor) -> Tensor:
        return ops.linear(states, self.head_weight)

    def loss(
        self, tokens: Tensor, positions: Tensor, attends: Sequence[Attend], targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The summed loss in nats, and each position's part of it."""
        return ops.cross_entropy(self(tokens, positions, attends), self.head_weight, targets)
