"""torchao, and the kernels of MSLK (formerly FBGEMM's) that it calls. Most paths end in ATen."""

from torch import Tensor

from .. import attention, elementwise, free, grouped, quantized  # noqa: F401
from ..matmul import KIND, contraction
from ..registry import RULES, Counts, prices, register


def _named(libraries: str, operators: str) -> str:
    return " ".join(f"{one}::{name}" for one in libraries.split() for name in operators.split())


prices(
    " ".join(
        (
            _named(
                "mslk fbgemm",
                "bf16i4bf16_rowwise bf16i4bf16_rowwise_batched bf16i4bf16_shuffled"
                " bf16i4bf16_shuffled_batched f8i4bf16_rowwise f8i4bf16_shuffled f8f8bf16"
                " f8f8bf16_rowwise f8f8bf16_rowwise_batched",
            ),
            _named(
                "torchao",
                "mx_fp8_bf16 blockwise_scaled_mm triton_fp8_gemm_1x128_128x128"
                " triton_fp8_gemm_1x128_128x1 swizzle_mm swizzle_scaled_mm da8w4_linear_cpu"
                " float8_linear_cpu scaled_int8_mm int_matmul int_scaled_matmul",
            ),
            "ao::blockwise_fp8_gemm",
        )
    ),
    KIND,
    deepspeed=True,
)(quantized.packed_linear)
register("torchao::emulated_blockwise_scaled_grouped_mm", RULES["_grouped_mm"])
register("torchao::qscaled_dot_product", RULES["scaled_dot_product_attention"])


@prices("torchao::rowwise_scaled_linear_sparse_cutlass_f8f8", KIND, deepspeed=True)
def semi_structured(out: Tensor, input: Tensor, input_scale: Tensor, weight: Tensor) -> Counts:
    """2 x MACs for the stored half of a 2:4 matrix"""
    return quantized.semi_structured_mm(out, weight)


@prices("mslk::f8f8bf16_conv", "convolution", deepspeed=True)
def convolution(out: Tensor, input: Tensor, weight: Tensor) -> Counts:
    """2 x MACs"""
    return contraction(out.numel() * (weight.numel() // len(weight)))


prices(
    _named(
        "torchao",
        "quantize_affine dequantize_affine choose_qparams_affine choose_scale_float8"
        " quantize_affine_float8_non_decomposed dequantize_affine_float8_non_decomposed"
        " mxfp8_quantize triton_to_mxfp8_dim0 triton_to_mxfp8_dim1 triton_mxfp8_dequant_dim0"
        " mxfp8_quantize_3d_cutedsl mxfp8_quantize_2d_1x32_cutedsl mxfp8_quantize_2d_32x1_cutedsl"
        " mxfp8_quantize_3d_flydsl mxfp8_quantize_2d_1x32_flydsl mxfp8_quantize_2d_32x1_flydsl"
        " triton_fp8_blockwise_act_quant_lhs triton_fp8_blockwise_act_quant_rhs"
        " triton_fp8_blockwise_act_quant_transposed_lhs triton_fp8_blockwise_weight_quant_rhs"
        " triton_fp8_blockwise_weight_quant_transposed_rhs"
        " triton_fp8_blockwise_weight_quant_grouped_rhs"
        " triton_fp8_blockwise_weight_quant_grouped_transposed_rhs"
        " triton_fp8_blockwise_weight_quant_grouped_rhs_deepgemm"
        " triton_fp8_blockwise_weight_quant_grouped_transposed_rhs_deepgemm"
        " triton_fp8_blockwise_act_quant_k_grouped_deepgemm triton_fp8_per_group_rowwise_scales"
        " triton_fp8_per_group_colwise_scales triton_fp8_rowwise_transpose_rhs"
        " triton_fp8_rowwise_transpose_rhs_fused triton_fp8_colwise_3d_scale_and_cast"
        " triton_fp8_rowwise_2d_scale_and_cast triton_weight_quantize_2d",
    )
    + " ao::mslk_quantize_nvfp4 ao::mslk_calculate_group_max "
    + _named("mslk fbgemm", "quantize_fp8_per_tensor quantize_fp8_per_row"),
    elementwise.KIND,
)(quantized.per_value)
register(
    _named(
        "torchao",
        "triton_mx_block_rearrange triton_mx_block_rearrange_2d_M_groups"
        " triton_mx_block_rearrange_2d_K_groups triton_mx_block_rearrange_per_group_3d"
        " mx_block_rearrange_2d_M_groups fused_pad_token_groups fused_unpad_token_groups"
        " _fill_indices_wrapper _triton_permute_bwd to_sparse_semi_structured_cutlass_sm9x_f8"
        " da8w4_linear_prepack_cpu float8_linear_prepack_cpu",
    )
    + " mslk::preshuffle_i4",
    free.COPY,
)
