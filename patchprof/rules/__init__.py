"""The one table of prices. Importing a family's file registers its rules."""

from . import (  # noqa: F401
    attention,
    collectives,
    convolution,
    einsum,
    elementwise,
    free,
    linalg,
    matmul,
    normalization,
    optimizers,
    recurrent,
    reductions,
)
