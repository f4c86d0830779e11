"""nanoGPT's recipe from torch's stock layers: GPT-2 on one stream, is_causal and fused AdamW."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from system.machine import Machine


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(
            nn.LayerNorm(width, bias=False), nn.Linear(width, 3 * width, False)
        )
        self.out = nn.Linear(width, width, False)
        up, down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)
        self.mlp = nn.Sequential(nn.LayerNorm(width, bias=False), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, -1, min(64, x.shape[-1]))).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Peer(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(50304, cfg.n_embd) / 50)
        self.places = nn.Parameter(torch.randn(cfg.block_size, cfg.n_embd) / 50)
        layers = [Layer(cfg.n_embd) for _ in range(cfg.n_layer)]
        self.body = nn.Sequential(*layers, nn.LayerNorm(cfg.n_embd, bias=False))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.body(F.embedding(tokens, self.words) + self.places), self.words)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def peer_step(cfg: Config) -> Callable[[], None]:
    """With cfg's depth, width and batch. Its tokens are already on the device."""
    machine = Machine(cfg)
    model, rows = Peer(cfg).to(machine.device), min(cfg.micro_batch_size, cfg.global_batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    tokens = torch.randint(50257, (2, rows, cfg.block_size), device=machine.device)
    if machine.compile:
        model.compile()

    def step() -> None:
        for _ in range(cfg.global_batch_size // rows):
            with machine.autocast():
                loss = model(*tokens)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
