"""The one table of prices. Importing a family's file registers its rules."""

from . import (  # noqa: F401
    accumulation,
    attention,
    collectives,
    convolution,
    einsum,
    elementwise,
    free,
    fvcore,
    grouped,
    libraries,
    linalg,
    losses,
    matmul,
    normalization,
    optimizers,
    quantized,
    recurrent,
    reductions,
)
