"""Small Triton kernels. If ``TRITON_INTERPRET=1`` is set before the import, they need no GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)


try:
    tuned = triton.autotune(
        [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})],
        key=["count"],
        do_bench=lambda launch, quantiles: (launch(), launch(), [1.0] * 3)[2],
    )(scale)
except RuntimeError:  # older releases cannot tune without a GPU
    tuned = triton.heuristics({"BLOCK": lambda arguments: 16})(scale)


def doubled(x, tune=False):
    out, grid = torch.empty_like(x), lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)
    if tune:
        tuned[grid](x, out, count=x.numel())
    else:
        scale[grid](x, out, x.numel(), BLOCK=16)
    return out


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x)

    @staticmethod
    def backward(ctx, grad):
        return doubled(grad.contiguous(), tune=True)
