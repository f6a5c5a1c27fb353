"""apex's norms, at the prices of torch's, and its fused Adam."""

from typing import Any

from torch import Tensor

from ..normalization import KIND
from ..registry import Counts, prices
from .deepspeed import register_optimizer


def _register_norm(forward: str, backward: str, flops: int) -> None:
    for name, each in ((forward, flops), (backward, 2 * flops)):

        def per_element(out: Any, input: Tensor, /, *, each: int = each) -> Counts:
            return each * input.numel(), 0

        per_element.__doc__ = f"{each} an element"
        prices(f"apex::{name}", KIND)(per_element)


_register_norm("fused_layer_norm_affine_fwd", "fused_layer_norm_affine_bwd", 5)
_register_norm("fused_layer_norm_fwd", "fused_layer_norm_bwd", 4)
_register_norm("fused_rms_norm_affine_fwd", "fused_rms_norm_affine_bwd", 4)
_register_norm("fused_rms_norm_fwd", "fused_rms_norm_bwd", 3)
_register_norm("group_norm_nhwc_fprop", "group_norm_nhwc_bprop", 5)
register_optimizer("apex.optimizers.fused_adam:FusedAdam", steps=7, states=2)
