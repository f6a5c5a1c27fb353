"""Operators that do no arithmetic.

ATen's tags reveal most views. The common ones are also named here, so that they get a wrapper.
"""

from . import traffic
from .registry import make_rule, register

VIEW = make_rule("view", None, None)
COPY = make_rule("copy", None, traffic.copies)
CREATION = make_rule("creation", None, traffic.writes)
BOOKKEEPING = make_rule("bookkeeping", None, None)

register(
    "view view_as reshape reshape_as _unsafe_view _reshape_alias transpose t permute movedim"
    " swapaxes expand expand_as broadcast_to squeeze unsqueeze flatten unflatten narrow select"
    " chunk split split_with_sizes tensor_split unbind unsafe_chunk unsafe_split"
    " unsafe_split_with_sizes as_strided detach resize resize_as set _nested_view_from_buffer",
    VIEW,
)
register(
    "to type_as float half bfloat16 double long int bool contiguous _to_copy"
    " dropout feature_dropout alpha_dropout feature_alpha_dropout",
    make_rule("copy", None, traffic.converts),
)
register(
    "clone copy _copy_from _copy_from_and_resize cat concat concatenate stack _chunk_cat"
    " one_hot block_diag repeat repeat_interleave flip roll rot90 tril triu diag_embed complex"
    " embedding index _unsafe_index _unsafe_masked_index index_select gather take masked_select"
    " where masked_fill nonzero nonzero_static native_dropout native_dropout_backward"
    " _fused_dropout _masked_scale _dyn_quant_pack_4bit_weight"
    " constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d"
    " replication_pad1d replication_pad2d replication_pad3d"
    " reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward"
    " replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward"
    " pixel_shuffle pixel_unshuffle channel_shuffle im2col max_unpool2d max_unpool3d lu_unpack"
    " slice_scatter select_scatter diagonal_scatter as_strided_scatter masked_scatter_backward"
    " slice_backward select_backward diagonal_backward _pack_padded_sequence int_repr"
    " _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce"
    " sparse_mask _sparse_mask_projection _convert_indices_from_coo_to_csr"
    " _convert_indices_from_csr_to_coo to_mkldnn _pin_memory _lazy_clone _conj_physical"
    " _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor"
    " _nested_tensor_from_mask _nested_tensor_from_tensor_list _nested_from_padded"
    " _nested_from_padded_tensor _nested_select_backward to_padded_tensor"
    " _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward"
    " _cudnn_rnn_flatten_weight _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu"
    " _cslt_compress _to_sparse_semi_structured _sparse_semi_structured_tile"
    " _sparse_semi_structured_apply _sparse_semi_structured_apply_dense"
    " quantized::cat quantized::dropout quantized::embedding_byte quantized::embedding_4bit"
    " quantized::linear_prepack quantized::linear_unpack quantized::conv2d_prepack"
    " fsdp::all_gather_copy_in fsdp::chunk_cat fsdp::copy_ fsdp::split_with_sizes_copy"
    " fsdp::chunk_cat_mixed_dtype",
    COPY,
)
register("index_copy index_fill masked_scatter", make_rule("copy", None, traffic.updates))
register(
    "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full fill zero eye"
    " arange range linspace logspace scalar_tensor tril_indices triu_indices _efficientzerotensor"
    " bartlett_window blackman_window hamming_window hann_window kaiser_window"
    " fft_fftfreq fft_rfftfreq rand randn randint randperm rand_like randn_like randint_like"
    " uniform normal normal_functional bernoulli random exponential cauchy geometric log_normal"
    " _philox_normal _philox_uniform _philox_randint _philox_key_split _philox_key_fold_in"
    " poisson binomial multinomial _standard_gamma _sample_dirichlet"
    " _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors"
    " sparse_compressed_tensor _sparse_compressed_tensor_with_dims _spdiags",
    CREATION,
)
register(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
    " _empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized"
    " _new_zeros_with_same_feature_meta _has_same_storage_numel"
    " _local_scalar_dense item is_nonzero equal allclose is_same_size is_set_to is_pinned"
    " is_coalesced _coalesced _nnz sparse_dim dense_dim _dimI _dimV sparse_resize"
    " sparse_resize_and_clear qscheme q_scale q_zero_point q_per_channel_scales"
    " q_per_channel_zero_points q_per_channel_axis record_stream size stride numel dim sym_size"
    " sym_stride sym_numel sym_storage_offset storage_offset is_contiguous sym_is_contiguous"
    " is_strides_like_format is_non_overlapping_and_dense"
    " _linalg_check_errors _assert_async _assert_scalar _assert_tensor_metadata _is_all_true"
    " _is_any_true sym_constrain_range sym_constrain_range_for_size _print _fused_sdp_choice"
    " _use_miopen_ctc_loss _cslt_sparse_mm_search symm_mem::_rendezvous symm_mem::_barrier"
    " symm_mem::get_remote_tensors symm_mem::stream_write_value32_ symm_mem::memset32_"
    " _use_cudnn_ctc_loss _cudnn_init_dropout_state _validate_compressed_sparse_indices"
    " _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets"
    " _nested_tensor_from_mask_left_aligned _nested_compute_contiguous_strides_offsets"
    " _nested_get_offsets _nested_get_lengths _nested_get_ragged_idx _nested_get_min_seqlen"
    " _nested_get_max_seqlen _nested_get_jagged_dummy prim::device prim::layout"
    " profiler::_record_function_enter profiler::_record_function_enter_new"
    " profiler::_record_function_exit inductor::resize_storage_bytes_ c10d::check_for_nan"
    " _c10d_functional::wait_tensor _c10d_functional::_wrap_tensor_autograd"
    " _dtensor::mesh_get_process_group fsdp::record_grad_output_stream",
    BOOKKEEPING,
)
