"""Profiles for the tests of reports and files."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import patchprof

SAVED = Path(__file__).parent / "results" / "saved"
HOSTILE = [
    "</script><script>hacked=1</script><img src=x onerror=hacked=1>",
    "=cmd|' /C calc'!A0",
    "a|b *c* `d` [e](f)",
    "50%_of_$x$ & \\input{y}",
    "\x1b[2Jtwo\nlines",
    "模型 é",
]


class Block(nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
        self.mlp = nn.Sequential(nn.Linear(16, hidden), nn.GELU(), nn.Linear(hidden, 16))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v)[:, 0]
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, blocks=4, odd=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 16), nn.Linear(16, 100, bias=False)
        self.blocks = nn.Sequential(*(Block(34 if n == odd else 32) for n in range(blocks)))
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def step(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    with patchprof.profile(model, **options) as p:
        model(torch.ones(2, 8, dtype=torch.long)).sum().backward()
        optimizer.step()
    return p


def saved():
    """A training step of ``Transformer(odd=2)`` with every option on, as version 1 saved it."""
    return patchprof.load(SAVED / "version-1.json")


def hostile():
    """Each name is that of a module and of a scope, and an uncounted operator's reason."""
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in HOSTILE})
    with patchprof.profile(model, trace=True, rules={"tanh": lambda out: HOSTILE[0]}) as p:
        for name in HOSTILE:
            with patchprof.scope(name):
                model[name](torch.ones(4)).tanh().exp()
    return replace(p, notes=tuple(HOSTILE))
