"""``patchprof plan``: the ways to train or serve a model on some GPUs."""

import re
from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from ..planning.request import PlanOptions
from ..reports import formats
from ..results import amounts
from ..results.spelling import as_flags
from . import flags
from .console import Console
from .outputs import Outputs
from .progress import working

PURPOSE = "find how to train or serve a model on some GPUs, and how fast"


_FORMATS = (formats.JSON, *formats.OF_LISTING)
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}
_SEARCHED = {
    "shard": "sharding: ddp, zero1, zero2, or fsdp (also zero3)",
    "shard_group": "size of FSDP's groups",
    "tp": "size of tensor-parallel group",
    "cp": "size of context-parallel group",
    "pp": "number of pipeline stages",
    "virtual_stages": "number of interleaved stages on a GPU",
    "ep": "size of expert-parallel group",
    "batch": "size of micro-batch",
    "accumulation": "number of micro-batches in an update",
    "checkpointing": "kind of checkpointing",
}


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("spec", help="the model, as for patchprof model")
    flags.add_options(
        command,
        PlanOptions,
        seq={"type": flags.explaining(_length)},
        output={"type": flags.explaining(_length)},
        decode={"help": "plan for serving, instead of training"},
        gpus={"help": "how many GPUs there are (default: 1)"},
        chunked_loss={
            "help": "try only a chunked loss, or only a whole one",
            "action": BooleanOptionalAction,
        },
        tokens={"type": flags.amount("tokens")},
        latency={"type": flags.explaining(_seconds)},
        price={"type": flags.explaining(_price), "action": "append"},
        efficiencies={"type": flags.explaining(_efficiency)},
        **{name: {"help": f"try only this {what}"} for name, what in _SEARCHED.items()},
    )
    flags.add_output(add, _FORMATS, dest="files")
    add("--paper", action="store_true", help=flags.PAPER)
    flags.add_hardware(command, can_compare=True)


def _seconds(text: str) -> float:
    number, unit = re.fullmatch(r"(.*?)\s*([mu]?s)?", text.strip().lower(), re.DOTALL).groups()  # type: ignore[union-attr]
    return _decimal(number, "a time; write it like 50ms or 0.05") * _SECONDS[unit or "s"]


def _price(text: str) -> float:
    return _decimal(
        text.strip(" $\u20ac\u00a3"), "one price; write it like 2.50, and repeat the flag for more"
    )


def _decimal(text: str, what: str) -> float:
    """A comma before one or two digits is a decimal one."""
    try:
        return float(re.sub(r",(?=\d\d?$)", ".", text))
    except ValueError:
        raise ValueError(f"{text!r} is not {what}") from None


def _length(text: str) -> int:
    if re.search(r"\d\s*[km]$", text.strip(), re.IGNORECASE):
        raise ValueError(f"{text!r} could count in 1000s or 1024s; write all its digits")
    return amounts.parse_quantity(text, unit="tokens")


def _efficiency(text: str) -> tuple[str, float]:
    name, _, value = text.replace(",", ".").partition("=")
    try:
        number = float(value.strip().removesuffix("%"))
    except ValueError:
        raise ValueError(f"{text!r} is not one efficiency; write it like matmul=0.8") from None
    return name.strip(), number / 100 if "%" in value else number


@as_flags()
def main(options: Namespace, console: Console) -> int:
    names = options.hardware or [None]
    kinds = [
        Namespace(**vars(options) | {"hardware": name, "output": options.files}) for name in names
    ]
    outputs, *others = (Outputs(kind, console, _FORMATS) for kind in kinds)
    hardware = list(filter(None, (one.hardware.device() for one in (outputs, *others))))
    if not hardware:
        raise ValueError("a plan is for some GPU; name it, as in --hardware H100")
    given = flags.given_options(options, PlanOptions)
    given["efficiencies"] = dict(options.efficiencies or ())
    with working(options.traceback) as stage:
        from ..planning.planner import plan

        table = plan(options.spec, hardware=hardware, progress=stage, **given)
    return outputs.deliver_table(lambda device: table)
