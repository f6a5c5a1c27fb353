"""A small language model in which each mistake that advice knows can be switched on."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import patchprof

HEAD = 64
LARGE = dict(width=2048, batch=4, seq=2048)  # for a sizing, so that a GPU would be busy
SMALL = dict(width=64, batch=4, seq=128, vocabulary=64, dtype=torch.float32)  # for a real run


class Block(nn.Module):
    def __init__(self, width, by_hand, reads):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.by_hand, self.reads = by_hand, reads

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        if self.by_hand:
            mixed = (q @ k.mT / HEAD**0.5).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        if self.reads:
            self.reads(torch.ones(1, dtype=torch.long, device=x.device))
        return x + self.out(F.gelu(mixed.transpose(1, 2).flatten(2)))


class Net(nn.Module):
    def __init__(self, width, vocabulary, dtype, head_dtype, spare, chunks, checkpoints, **block):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, **block) for _ in range(6)).to(dtype)
        self.spare = nn.Linear(width, 4 * width, dtype=dtype) if spare else None
        self.head = nn.Linear(width, vocabulary, bias=False, dtype=head_dtype or dtype)
        self.chunks, self.checkpoints = chunks, checkpoints

    def forward(self, x, attention_mask=None):
        for index, block in enumerate(self.blocks):
            is_redone = self.checkpoints is True or index < self.checkpoints
            x = checkpoint(block, x, use_reentrant=False) if is_redone else block(x)
        if self.spare:
            self.spare(x)
        tokens = x.flatten(0, 1).to(self.head.weight.dtype)
        if not self.chunks:
            return self.head(tokens).mean()
        if self.chunks == 1:
            return self.loss(tokens)
        parts = tokens.chunk(self.chunks)
        return sum(checkpoint(self.loss, part, use_reentrant=False) for part in parts)

    def loss(self, tokens):
        targets = torch.zeros(len(tokens), dtype=torch.long, device=tokens.device)
        return F.cross_entropy(self.head(tokens).float(), targets)


def _build(batch, seq, length=None, **options):
    """`length` is that of each sample, without its padding."""
    usual = dict(vocabulary=4096, dtype=torch.bfloat16, head_dtype=None, spare=False, chunks=0)
    options = usual | dict(checkpoints=False, by_hand=False, reads=None) | options
    inputs = {"x": torch.ones(batch, seq, options["width"], dtype=options["dtype"])}
    if length:
        inputs["attention_mask"] = (torch.arange(seq, device="cpu") < length).repeat(batch, 1)
    return Net(**options), inputs


def sized(optimizer="adamw-fused", compile=False, setup=(), **options):
    """`setup` has further options of `size`, as pairs."""
    with torch.device("meta"):
        model, inputs = _build(**LARGE | options)
    setup = dict(setup, optimizer=optimizer, compile=compile)
    return patchprof.size(model, inputs=inputs, train=True, **setup)


def run(optimizer="adamw-fused", memory=True, **options):
    """A second step on the CPU, when the optimizer has its state."""
    model, inputs = _build(**SMALL | options)
    kernels = {"fused": True} if optimizer == "adamw-fused" else {"foreach": True}
    stepper = torch.optim.AdamW(model.parameters(), **kernels)

    def step():
        model(**inputs).backward()
        stepper.step()
        stepper.zero_grad()

    step()
    with patchprof.profile(model, memory=memory) as p:
        step()
    return p
