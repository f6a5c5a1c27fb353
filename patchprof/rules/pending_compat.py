"""The private names of torch that the rules use."""

from typing import Any

import torch

from .. import compat


def positional_names(operator: Any) -> tuple[str, ...]:
    return tuple(arg.name for arg in operator._schema.arguments if not arg.kwarg_only)


def group_size(argument: Any) -> int:
    """The ranks of a process group as an operator gets it: boxed, by name or as it is."""
    if isinstance(argument, str):
        find = compat.require("torch.distributed.distributed_c10d:_resolve_process_group")
        return find(argument).size()
    is_boxed = isinstance(argument, torch.ScriptObject)
    return (torch.distributed.ProcessGroup.unbox(argument) if is_boxed else argument).size()
