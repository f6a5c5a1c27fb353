"""Every option of a sizing, declared once for `size`, `plan` and their commands' flags.

The command line reads this before it knows whether it needs torch, so it imports none.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

if TYPE_CHECKING:
    import torch
    from torch.nn import Module

OPTIMIZER_NAMES = "adamw, adamw-fused, adamw-8bit, adam, adafactor, sgd, momentum or none"
Progress = Callable[[str], None]
_Value = TypeVar("_Value")
_Options = TypeVar("_Options")
_Result = TypeVar("_Result", covariant=True)
_Keywords = ParamSpec("_Keywords")


def option(default: _Value, help: str, **flag: object) -> _Value:
    """A field that also has a flag. The other arguments are those of argparse."""
    return field(default=default, metadata={"help": help, **flag})


def number(help: str, metavar: str = "N") -> int | None:
    return option(None, help, type=int, metavar=metavar)


def switch(help: str) -> bool:
    return option(False, help, action="store_true")


def _silently(stage: str) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Those that `size` and `plan` share."""

    seq: int | None = number("the tokens in a sample, or in a prompt (default: 128)")
    inputs: object = option(
        None,
        "one input, as 1x3x224x224, 1x128:int64 or name=1x128:int64; repeat it for more",
        action="append",
        metavar="SHAPE",
    )
    image: str | Sequence[int] | int | None = option(
        None, "the image in a vision-language prompt, as 448x448, or none", metavar="HxW"
    )
    dtype: "str | torch.dtype | None" = option(
        None, "the weights' type, such as bfloat16 (default: the model's own)"
    )
    precision: str | None = option(
        None,
        "bf16-mixed, fp16-mixed or fp8-mixed, with float32 weights; bf16-master, with float32"
        " gradients and a float32 copy in the optimizer; or pure bf16, fp16 or fp32",
    )
    quantize: str | None = option(
        None, "nf4, int8, fp8 or mxfp4 weights; none ignores the config's", metavar="FORMAT"
    )
    optimizer: str = option("adamw", f"{OPTIMIZER_NAMES} (default: adamw)")
    lora: int | None = number("train only adapters of this rank (needs peft)", "RANK")
    lora_targets: Sequence[str] | None = option(
        None,
        "the layers to adapt (default: peft's choice for the model, or else attention's)",
        type=lambda text: text.split(","),
        metavar="NAME[,NAME...]",
    )
    compile: bool = switch("assume that small operators are fused, as by torch.compile")
    decode: bool = switch("a prefill of --seq tokens, then one decode step")
    gpus: int | None = number("the GPUs in the job; figures are per GPU (default: one replica's)")
    shard: str | None = option(
        None, "how ranks share the training: ddp, zero1, zero2, or fsdp (also zero3)"
    )
    shard_group: int | None = number("shard within groups of this many replicas (hybrid FSDP)")
    tp: int | None = number("split each layer over this many GPUs (tensor parallelism)")
    sequence_parallel: bool = switch("with --tp, also split the norms, the vocabulary and the loss")
    cp: int | None = number("split each sequence over this many GPUs (context parallelism)")
    pp: int | None = number("split the blocks into this many pipeline stages")
    virtual_stages: int | None = number("with --pp, the interleaved pipeline stages per GPU")
    ep: int | None = number("split a MoE's experts over this many GPUs (expert parallelism)")
    batch: int | None = number("the micro-batch size per replica (default: 1)")
    accumulation: int | None = number("gradient accumulation steps (default: 1)")
    global_batch: int | None = number("the samples in one update, on all the GPUs together")
    checkpointing: bool | str | None = option(
        None,
        "recompute each block's activations in backward; selective keeps the costly ones",
        nargs="?",
        const=True,
        metavar="full|selective|reentrant|none",
    )
    chunked_loss: bool | None = option(
        None, "compute a language model's logits and loss in chunks", action="store_true"
    )
    trust_remote_code: bool = switch("let a hub model's own code run")
    progress: Progress = _silently


@dataclass(frozen=True, kw_only=True)
class SizeOptions(ModelOptions):
    train: bool = switch("a training step: forward, backward and optimizer")
    device: str | None = option(None, "run for real on this torch device, and time it")
    repeat: int | None = number(
        "with --device, how many runs to time (default: up to 10, in about 5 s)"
    )


def values_of(options: ModelOptions, record: type[ModelOptions]) -> dict[str, Any]:
    """Those of the options that `record` declares, by name."""
    return {one.name: getattr(options, one.name) for one in fields(record)}


class _ForAModel(Protocol[_Keywords, _Result]):
    def __call__(
        self, model: "str | Module", *args: _Keywords.args, **options: _Keywords.kwargs
    ) -> _Result: ...


def taking(
    record: Callable[_Keywords, _Options],
) -> Callable[[Callable[["str | Module", _Options], _Result]], _ForAModel[_Keywords, _Result]]:
    """Makes ``function(model, options)`` take the fields of `record` as its keywords."""

    def decorate(function: Callable[["str | Module", _Options], _Result]) -> Any:
        own = inspect.signature(function)
        keywords = inspect.signature(record).parameters.values()
        signature = own.replace(parameters=[own.parameters["model"], *keywords])

        @functools.wraps(function)
        def call(*args: "str | Module", **kwargs: Any) -> _Result:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}(): {error}") from None
            model = given.pop("model")
            options = {
                name: _plain(value, signature.parameters[name]) for name, value in given.items()
            }
            return function(model, record(**options))  # type: ignore[call-arg]

        vars(call)["__signature__"] = signature
        hints = {name: one.annotation for name, one in signature.parameters.items()}
        # Those in quotes name torch, which this module does not import.
        call.__annotations__ = {
            name: hint
            for name, hint in (hints | {"return": own.return_annotation}).items()
            if not isinstance(hint, str)
        }
        return call

    return decorate


def _plain(value: object, parameter: inspect.Parameter) -> Any:
    """A sweep often gives numpy's numbers. Text for a switch would always be true."""
    if isinstance(value, str) and parameter.annotation in (bool, bool | None):
        raise ValueError(f"{parameter.name} is True or False, not {value!r}")
    if isinstance(value, numbers.Integral) and not isinstance(value, int):
        return int(value)
    return value
