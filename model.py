"""The decoder, its logits and its loss. These lines run in training, validation and sampling alike.

Each layer is handed its attention as a function, and knows no mask or kernel. The defaults are
Qwen3's, with a ReLU-squared MLP; configs/gpt2_switches.yaml gives GPT-2, and `gated` Llama.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from system import ops

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on (B, T, heads, head_dim)
Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and sines, (B, T, 1, head_dim / 2)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu2": lambda x: F.relu(x).square(),
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}


def rms_norm(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def rope_rates(cfg: Config) -> Tensor:
    """The angle by which each pair of channels turns from one position to the next."""
    rates = 1 / cfg.rope_base ** (torch.arange(0, cfg.head_dim, 2) / cfg.head_dim)
    if cfg.rope_scaling:  # Llama 3 slows the pairs that turned only a little in its first context
        factor, low, high, context = cfg.rope_scaling
        kept = ((context * rates / math.tau - low) / (high - low)).clamp(0, 1)
        rates = torch.lerp(rates / factor, rates, kept)
    return rates


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, where channel i is paired with channel i + head_dim / 2."""
    x1, x2 = x.chunk(2, dim=-1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1)


class Linear(nn.Linear):
    """nn.Linear with a quicker product on CPUs. GPT.initialise or a checkpoint fills its weight."""

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.eps) * self.weight


def make_norm(cfg: Config) -> nn.Module:
    if cfg.norm == "layer":
        return nn.LayerNorm(cfg.n_embd, cfg.eps, bias=cfg.bias)
    return RMSNorm(cfg.n_embd, cfg.eps)


class SelfAttention(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.heads = [cfg.n_head, cfg.kv_heads, cfg.kv_heads]
        self.qkv = Linear(cfg.n_embd, sum(self.heads) * cfg.head_dim, cfg.bias)
        self.q_norm = RMSNorm(cfg.head_dim, cfg.eps) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(cfg.head_dim, cfg.eps) if cfg.qk_norm else nn.Identity()
        self.out = Linear(cfg.n_head * cfg.head_dim, cfg.n_embd, cfg.bias)

    def forward(self, x: Tensor, rope: Rotation | None, attend: Attend) -> Tensor:
        B, T, _ = x.shape
        q, k, v = self.qkv(x).view(B, T, sum(self.heads), -1).split(self.heads, dim=2)
        q, k = self.q_norm(q), self.k_norm(k)
        if rope is not None:
            q, k = rotate(q, *rope), rotate(k, *rope)
        # Norms and RoPE work in float32, and the flash kernel ignores autocast.
        y = attend(q.to(v.dtype), k.to(v.dtype), v)
        return self.out(y.reshape(B, T, -1))


class MLP(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.activation, self.gated = ACTIVATIONS[cfg.activation], cfg.gated
        self.up = Linear(cfg.n_embd, (2 if cfg.gated else 1) * cfg.mlp_dim, cfg.bias)
        self.out = Linear(cfg.mlp_dim, cfg.n_embd, cfg.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.gated:
            gate, value = x.chunk(2, dim=-1)
            return self.out(self.activation(gate) * value)
        return self.out(self.activation(x))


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
        self.cfg, self.vocab_size = cfg, vocab_size

        def table(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(rows, cfg.n_embd))

        self.token_embedding = table(vocab_size)
        self.position_embedding = None if cfg.rope else table(cfg.block_size)
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.n_layer))
        self.norm = make_norm(cfg)
        self.head = None if cfg.tie_embeddings else table(vocab_size)

        # As tables, since a compiled kernel would work the angles out again for every element.
        angles = torch.arange(cfg.block_size)[:, None, None] * rope_rates(cfg)
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)

    @torch.no_grad()
    def initialise(self) -> None:
        """The textbook start: each block is the identity, and an untied head is uniform."""
        for table in (self.token_embedding, self.position_embedding):
            if table is not None:
                table.normal_(std=0.02 if self.head is None else 1.0)
        for name, module in self.named_modules():
            if isinstance(module, Linear) and name.endswith(".out"):
                module.weight.zero_()
            elif isinstance(module, Linear):
                module.weight.normal_(std=(3 * module.in_features) ** -0.5)
        if self.cfg.init == "induction" and self.cfg.can_start_with_induction:
            plant_induction(self)

    @property
    def head_weight(self) -> Tensor:
        return self.token_embedding if self.head is None else self.head

    def embed(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.token_embedding)
        return rms_norm(x, self.cfg.eps) if self.cfg.embedding_norm else x

    def states(self, tokens: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        """(B, T) tokens and positions to (B, T, n_embd), with one `attend` for each layer."""
        x, rope = self.embed(tokens), None
        if self.position_embedding is None:
            rope = self.cos[positions], self.sin[positions]
        else:
            x = x + F.embedding(positions, self.position_embedding)
        x = F.dropout(x, self.cfg.dropout, self.training).to(ops.residual_dtype(x))
        for block, attend in zip(self.blocks, attends):
            x = block(x, rope, attend)
        return self.norm(x)

    def logits(self, states: Tensor) -> Tensor:
        logits = ops.unembed(states, self.head_weight)  # states @ head_weight.T, in float32
        return logits

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """(N, vocabulary) and (N,) to each target's loss in nats."""
        loss = F.cross_entropy(logits, targets, reduction="none")
        return loss

    def forward(
        self, tokens: Tensor, positions: Tensor, attends: Sequence[Attend], targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The sum of `loss(logits(states))` over the scored targets, and each one's part of it."""
        return ops.summed_loss(self, self.states(tokens, positions, attends), targets)


def plant_induction(model: GPT) -> None:
    """Start with heads that look for an earlier occurrence of the last two tokens.

    Copying what followed it is then quick to learn; a short run rarely finds this by itself.
    It is a prior, set in the weights alone; --init=textbook leaves it out.
    """
    cfg, embedding = model.cfg, model.token_embedding.detach()
    lags, rank = min(2, cfg.kv_heads), min(cfg.head_dim // 2, cfg.n_embd // 6)
    rates, group, scale = rope_rates(cfg), cfg.n_head // cfg.kv_heads, 0.7

    def head(attn: Any, h: int) -> list[Tensor]:
        """Views of kv head h and its first query head: q, k and v, each (head_dim, n_embd)."""
        q, k, v = attn.qkv.weight.view(-1, cfg.head_dim, cfg.n_embd).split(attn.heads)
        return [q[h * group], k[h], v[h]]

    # Share out the residual stream: one constant direction, and slot n for the token n back.
    basis = nn.init.orthogonal_(torch.empty(cfg.n_embd, cfg.n_embd))
    constant, slots = basis[0], basis[1:].split(rank)[: lags + 1]
    now, before = torch.cat(slots[:-1]), torch.cat(slots[1:])
    length = embedding.norm(dim=1).mean()
    embedding -= embedding @ before.T @ before
    embedding += torch.outer(length / 2 - embedding @ constant, constant)

    # Layer 0 fills the slots. Its q and k read only the constant, so position alone decides,
    # and a key turned by `lag` positions lines up with the query that comes `lag` later.
    first: Any = model.blocks[0].attn
    query = 3 * scale * F.normalize(torch.cat([rates**0.25, torch.zeros_like(rates)]), dim=0)
    for lag in range(1, lags + 1):
        q, k, v = head(first, lag - 1)
        q[:] = torch.outer(query, constant)
        k[:] = torch.outer(rotate(query, (lag * rates).cos(), (lag * rates).sin()), constant)
        v[:rank] = scale * slots[0]
        column = (lag - 1) * group * cfg.head_dim
        first.out.weight[:, column : column + rank] = slots[lag].T

    # In later layers, head 0 matches a query's last tokens with the tokens before a key.
    # It uses only the pairs that RoPE turns slowly, so that a distant match counts too.
    slow = (rates < 1 / 30).repeat(2)
    for block in model.blocks[1:]:
        q, k, _ = head(block.attn, 0)
        mix = nn.init.orthogonal_(torch.empty(cfg.head_dim, len(now)))
        mix *= scale * slow[:, None]
        q[:], k[:] = mix @ now, mix @ before

    for name, gain in model.named_parameters():  # higher gains make the attention sharper
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            gain.fill_(1.5)
