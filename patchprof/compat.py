"""Every private name of torch that patchprof uses. A new torch release is checked here."""

import importlib
from collections.abc import Iterator
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map as tree_map

SUPPORTED = "2.13 and 2.14"


def require(path: str) -> Any:
    """The object at ``module:attribute``, or an error that names the torch release."""
    module, _, attribute = path.partition(":")
    try:
        found = importlib.import_module(module)
        return attrgetter(attribute)(found) if attribute else found
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"patchprof needs {path.replace(':', '.')}, which torch {torch.__version__} lacks;"
            f" it supports torch {SUPPORTED}"
        ) from error


def _owner_and_name(path: str) -> tuple[Any, str]:
    require(path)
    module, _, name = path.partition(":")
    return require(module), name


REDUCTION_TAG = getattr(torch.Tag, "reduction", None)


def is_weightless(tensor: torch.Tensor) -> bool:
    """Meta and fake tensors have a shape and nothing in it."""
    return tensor.is_meta or hasattr(tensor, "fake_mode")


def is_capturing() -> bool:
    """Whether this thread's CUDA work goes into a graph, and does not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def optional(path: str, default: Any = None) -> Any:
    try:
        return require(path)
    except ImportError:
        return default


# Where builtins live
TORCH_FUNCTIONS = require("torch:_C._VariableFunctions")
TORCH_FUNCTIONS_ALIAS = require("torch:_VF")
NN_FUNCTIONS = require("torch:_C._nn")
TENSOR_BASE = require("torch:_C.TensorBase")

# Dispatch modes
DispatchMode: Any = require("torch.utils._python_dispatch:TorchDispatchMode")
HigherOrderOperator = require("torch._ops:HigherOrderOperator")
mode_count = require("torch:_C._len_torch_dispatch_stack")
mode_at = require("torch:_C._get_dispatch_stack_at")
push_mode = require("torch:_C._push_on_torch_dispatch_stack")
pop_mode = require("torch:_C._pop_torch_dispatch_stack")
_mode_of_kind = require("torch:_C._get_dispatch_mode")
_MODE_KINDS = require("torch:_C._TorchDispatchModeKey")
_KEYS = require("torch:_C.DispatchKey")
_KeySet = require("torch:_C.DispatchKeySet")
_ExcludeKeys = require("torch:_C._ExcludeDispatchKeyGuard")
_has_kernel = require("torch:_C._dispatch_has_kernel_for_dispatch_key")
_NO_DISPATCH = require("torch:_C._disabled_torch_dispatch_impl")
# CPython's binder of any callable as a method, which has no public name. It binds in C.
as_method = type(vars(_KeySet)["add"])

# Other things that come between a call and its kernel
function_mode_is_on = require("torch:_C._is_torch_function_mode_enabled")
transforms_are_on = require("torch:_C._are_functorch_transforms_active")
jit_is_tracing = require("torch:_C._is_tracing")
tracing_state = require("torch:_C._get_tracing_state")
set_tracing_state = require("torch:_C._set_tracing_state")
torch_profiler_is_on = require("torch:_C._autograd._profiler_enabled")
without_torch_function = require("torch:_C.DisableTorchFunction")
skips_torch_function = optional("torch:_C._peek_should_skip_torch_function", bool)
# Forward-mode AD is on from level 0. It is read from a dictionary, which is quicker than a call.
_forward_ad, DUAL_LEVEL = _owner_and_name("torch.autograd.forward_ad:_current_level")
forward_ad = vars(_forward_ad)
_NO_FUNCTION = require("torch:_C._disabled_torch_function_impl")
context_decorator = require("torch.utils._contextlib:context_decorator")  # it handles generators

# Autograd
running_node = require("torch:_C._current_autograd_node")
next_sequence_number = require("torch:_C._autograd._get_sequence_nr")
sequence_number = methodcaller("_sequence_nr")
RUN_BACKWARD = _owner_and_name("torch.autograd:_engine_run_backward")

# Modules. A replica shares its original's hooks, so that dictionary is a module's identity.
identity = attrgetter("_forward_hooks")
children = attrgetter("_modules")
parameters = attrgetter("_parameters")
buffers = attrgetter("_buffers")
MODULE_CALL = require("torch.nn:Module._call_impl").__code__
ANY_GLOBAL_HOOK = require("torch.nn.modules.module"), "_has_any_global_hook"
GLOBAL_HOOKS = [
    require(f"torch.nn.modules.module:_global_{kind}hooks")
    for kind in ("forward_", "forward_pre_", "backward_", "backward_pre_")
]


# torch's wrappers around a whole module, by the attribute that holds it
WRAPPED_IN = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
}


class OwnMode(DispatchMode):
    """A dispatch mode of ours. torch does not wrap its handler in a costly guard against Dynamo."""

    supports_higher_order_operators = True
    __slots__ = ("_mode_key",)  # each push looks for it, and an empty slot is the quickest miss

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def make_scriptable(stand_in: Any, original: Any) -> None:
    """TorchScript knows builtins by their id. A stand-in lives as long as the process."""
    builtins = require("torch.jit._builtins:_get_builtin_table")()
    if id(original) in builtins:
        builtins[id(stand_in)] = builtins[id(original)]


def mode_blinder() -> Any:
    """A context in which no call reaches a dispatch mode."""
    return _ExcludeKeys(_KeySet(_KEYS.Python) | _KeySet(_KEYS.PythonTLSSnapshot))


def register_ahead_of_modes(kernels: dict[str, Any]) -> Any:
    """Register ATen kernels that run only under a mode or for a subclass. Returns their undoing."""
    library = require("torch:_C._dispatch_library")("IMPL", "aten", "")
    for name, kernel in kernels.items():
        library.impl(name, _KEYS.PythonTLSSnapshot, kernel, True)
    return library.reset


def carry_on(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """From such a kernel, go on as if it were not there."""
    below = keys & require("torch:_C._dispatch_keyset_full_after")(_KEYS.PythonTLSSnapshot)
    return operator.redispatch(below, *args, **kwargs)


def is_building_a_graph() -> bool:
    """Whether operators are being traced (export, make_fx) and not run."""
    return _mode_of_kind(_MODE_KINDS.PROXY) is not None or (
        _mode_of_kind(_MODE_KINDS.FAKE) is not None
        and optional("torch.compiler:is_exporting", bool)()
    )


def is_sharding_rehearsal(frame: FrameType) -> bool:
    """DTensor tries each operator on fake global shapes before it does the work."""
    return frame.f_globals.get("__name__") == "torch.distributed.tensor._sharding_prop"


def is_recomputation(frame: FrameType) -> bool:
    """The frame in which non-reentrant checkpointing runs its function again."""
    return frame.f_code.co_name == "recompute_fn"


def intercepts_calls(kind: type) -> bool:
    """Whether an argument of this type changes what a torch function does."""
    return (
        getattr(kind, "__torch_function__", _NO_FUNCTION) is not _NO_FUNCTION
        or getattr(kind, "__torch_dispatch__", _NO_DISPATCH) is not _NO_DISPATCH
        or issubclass(kind, torch.SymInt | torch.SymFloat)
    )


def qualified_name(operator: Any) -> str:
    if isinstance(operator, HigherOrderOperator):
        return f"higher_order::{operator.name()}"
    return operator._schema.name


def kernel_of(operator: Any) -> Any:
    """The operator's builtin, without the Python frame around it."""
    return operator._op if type(operator).__name__ == "OpOverload" else operator


def decomposer(operator: Any) -> Any:
    """A function that runs an operator through its parts, if that is all there is to it."""
    if isinstance(operator, HigherOrderOperator) or operator.namespace == "prim":
        return None
    try:
        composite, *own_kernels = (
            _has_kernel(operator.name(), key)
            for key in ("CompositeImplicitAutograd", "CPU", "CUDA", "CompositeExplicitAutograd")
        )
    except RuntimeError:  # known to TorchScript only
        return None
    if not composite or any(own_kernels):
        return None
    return lambda *args, **kwargs: operator._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def call_inputs(hook_caller: FrameType) -> Any:
    """The arguments of the module call that is running a hook. Hooks get no keyword arguments."""
    return [hook_caller.f_locals.get(name) for name in ("args", "kwargs")]


def saved_tensors(graph_node: Any) -> Iterator[torch.Tensor]:
    """What an autograd node keeps for backward, read without running any unpack hook."""
    for name in dir(graph_node):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(graph_node, name)
            except RuntimeError:  # already freed
                continue
            for slot in saved if isinstance(saved, tuple) else (saved,):
                kept = [slot, *_checkpoint_inputs(slot)]
                values = (getattr(one, "data", None) for one in kept)
                yield from (value for value in values if isinstance(value, torch.Tensor))


def _checkpoint_inputs(saved: Any) -> list[Any]:
    """Non-reentrant checkpointing keeps its inputs in its unpack hook, and not in the graph."""
    cells = getattr(getattr(saved, "unpack_hook", None), "__closure__", None) or ()
    frames = [cell.cell_contents for cell in cells]
    return [
        x
        for frame in frames
        if type(frame).__name__ == "_CheckpointFrame"
        for x in frame.saved_args
    ]


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a DTensor, or of a weight that ZeRO-3 partitions, that this rank holds."""
    shard = getattr(tensor, "_local_tensor", None)
    shard = getattr(tensor, "ds_tensor", None) if shard is None else shard
    return tensor if shard is None else shard


def fused_attention(query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)[
        0
    ]


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def storage_key(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def eager_stance() -> tuple[Any, str, Any]:
    """Where Dynamo keeps its stance, and the eager one. ``set_stance`` can refuse to run."""
    eager = require("torch._dynamo.eval_frame:DynamoStance")("force_eager")
    return *_owner_and_name("torch._dynamo.eval_frame:_stance"), eager


def dynamo_entry_points() -> list[tuple[Any, str]]:
    """The context that torch enters around a higher-order operator, and the body of export."""
    return [
        _owner_and_name("torch._higher_order_ops.utils:_set_compilation_env"),
        _owner_and_name("torch.export._trace:_export"),
    ]


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The indices and values of a sparse tensor, without a copy."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
