"""Every command and flag. The command reference in the docs is made from this."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from .. import __version__
from ..results import amounts
from ..results.records import CONVENTIONS, PHASES
from ..results.rows import MAKERS
from . import budgets

BAD_INPUT, OVER_BUDGET = 2, 3
_PAPER = "in tables, one unit a column, and booktabs in LaTeX"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"patchprof: {message} (see {self.prog} --help)\n")


def _explaining(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse hides the message of a ValueError."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,11}(\s*,\s*[1-9]\d{0,11})*", text.strip()):
        raise ValueError(f"{text!r} is not a whole number from 1 up, or a list such as 1,8,32")
    return [int(size) for size in text.split(",")]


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


def _steps(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text.strip())
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= first <= last:
        raise ValueError(f"{text!r} is not a step or a range such as 3-5; the first step is 1")
    return first, last


def _amount(unit: str) -> Callable[[str], int]:
    return _explaining(lambda text: amounts.parse_quantity(text, unit=unit))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="patchprof",
        description="What a PyTorch model costs, module by module.",
        epilog=f"Exit status: 0, {BAD_INPUT} for bad input, {OVER_BUDGET} if over budget.",
    )
    parser.add_argument("--version", action="version", version=f"patchprof {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose, add_own in (
        ("model", "size a model from its name or code, without its weights", _model),
        ("plan", "find how to train or serve a model on some GPUs, and how fast", _plan),
        ("run", "profile an unmodified script, and pass on its exit status", _run),
        ("show", "report a saved profile, merge those of ranks, or list those of models", _show),
        ("diff", "compare two saved profiles", _diff),
    ):
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
        )
        add_own(command.add_argument)
        if name != "plan":
            _add_report_flags(command, is_diff=name == "diff")
            _add_budget_flags(command, is_diff=name == "diff")
        if name != "diff":
            _add_hardware_flags(command)
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def _model(add: Any) -> None:
    add(
        "spec",
        nargs="+",
        help="hf:FOLDER (or a hub name), torchvision:NAME, timm:NAME, package.module:factory or"
        " file.py:factory; several make one table",
    )
    sizes = {"type": _explaining(_sizes), "metavar": "N[,N...]"}
    add("--batch", **sizes, help="the batch size (default: 1); several make a sweep")
    add("--seq", **sizes, help="the sequence length (default: 128); several make a sweep")
    add("--device", help="run for real on this torch device, and time it")
    add(
        "--repeat",
        type=int,
        metavar="N",
        help="with --device, how many runs to time (default: up to 10, in about 5 s)",
    )
    add("--decode", action="store_true", help="a prefill of --seq tokens, then one decode step")
    add("--train", action="store_true", help="a training step: forward, backward and optimizer")
    add(
        "--checkpointing",
        nargs="?",
        const=True,
        default=False,
        metavar="reentrant",
        help="recompute each block's activations in backward",
    )
    add("--gpus", type=int, metavar="N", help="size one rank of this many (default: --tp)")
    add("--shard", help="how ranks share the training: ddp, zero1, zero2, or fsdp (also zero3)")
    add(
        "--tp",
        type=int,
        metavar="N",
        help="split each layer over this many GPUs, by the model's own plan",
    )
    _add_model_flags(add)


def _plan(add: Any) -> None:
    add("spec", help="the model, as for patchprof model")
    add("--gpus", type=int, metavar="N", help="how many GPUs there are (default: 1)")
    add(
        "--seq",
        type=_explaining(_length),
        metavar="N",
        help="the tokens in a sample, or in a prompt (default: 128)",
    )
    add(
        "--tokens",
        type=_amount("tokens"),
        metavar="N",
        help="give days and GPU-hours for this many, as 1T",
    )
    add("--decode", action="store_true", help="plan for serving, instead of training")
    add("--shard", help="try only this sharding: ddp, zero1, zero2, or fsdp (also zero3)")
    add("--tp", type=int, metavar="N", help="try only tensor-parallel groups of this size")
    add(
        "--efficiency",
        type=_explaining(_efficiency),
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="replace one of the estimate's efficiencies, as matmul=0.8; repeat it for more",
    )
    _add_model_flags(add)
    _add_output_flag(add, ".html, .csv, .md, .rst, .tex or .txt")
    add("--paper", action="store_true", help=_PAPER)


def _add_model_flags(add: Any) -> None:
    add(
        "--input",
        action="append",
        dest="inputs",
        metavar="SHAPE",
        help="one input, as 1x3x224x224, 1x128:int64 or name=1x128:int64; repeat it for more",
    )
    add("--image", metavar="HxW", help="the image in a vision-language prompt, as 448x448, or none")
    add("--dtype", help="the weights' type, such as bfloat16 (default: the model's own)")
    add(
        "--precision",
        help="bf16-mixed or fp16-mixed, with float32 master weights; or pure bf16, fp16 or fp32",
    )
    add(
        "--quantize",
        metavar="FORMAT",
        help="nf4, int8, fp8 or mxfp4 weights; none ignores the config's",
    )
    add(
        "--optimizer",
        help="adamw (the default), adamw-fused, adamw-8bit, adam, adafactor, sgd, momentum or none",
    )
    add("--lora", type=int, metavar="RANK", help="train only adapters of this rank (needs peft)")
    add(
        "--lora-targets",
        type=lambda text: text.split(","),
        metavar="NAME[,NAME...]",
        help="the layers to adapt (default: peft's choice for the model)",
    )
    add("--trust-remote-code", action="store_true", help="let a hub model's own code run")


def _run(add: Any) -> None:
    add("-m", dest="is_module", action="store_true", help="the script is the name of a module")
    add(
        "--steps",
        type=_explaining(_steps),
        metavar="N[-M]",
        help="only these optimizer steps, or with no optimizer these model calls (default: all)",
    )
    add("--memory", action="store_true", help="track activations, gradients and the peak")
    add("script", nargs=argparse.REMAINDER, help="the script and its arguments, after all flags")


def _show(add: Any) -> None:
    add("files", nargs="+", metavar="FILE", help="a profile that was saved as .json")
    add("--table", action="store_true", help="give each file a row, even if they could be ranks")


def _diff(add: Any) -> None:
    add("old", help="the earlier profile, which is also the baseline of any budget")
    add("new", help="the later profile")


def _add_output_flag(add: Any, suffixes: str) -> None:
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help=f"also save as {suffixes}",
    )


def _add_report_flags(command: argparse.ArgumentParser, is_diff: bool) -> None:
    add = command.add_argument_group("report").add_argument
    suffixes = ".txt, .md or .html" if is_diff else ".json, .html, .csv, .md, .rst, .tex or .txt"
    _add_output_flag(add, suffixes)
    add("--convention", choices=CONVENTIONS, default="all", help="what the FLOPs include")
    if is_diff:
        return
    add("--by", choices=list(MAKERS), help="what a line stands for (default: module)")
    add("--depth", type=int, metavar="N", help="the whole tree down to this depth")
    add("--sort", metavar="COLUMN", help="largest first by this column, such as flops or seconds")
    add("--columns", metavar="KEY[,KEY...]", help="such as params,flops,seconds")
    add("--phase", choices=PHASES, help="count only this phase")
    add("--match", metavar="TEXT", help="only names or types with this text, or fitting this glob")
    add("--no-fold", dest="fold", action="store_const", const=False, help="list repeated blocks")
    add("--skip-masked", action="store_true", help="leave out the pairs that attention masks")
    add("--paper", action="store_true", help=_PAPER)


def _add_hardware_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("hardware").add_argument
    add(
        "--hardware",
        metavar="NAME",
        help="estimate for this device, such as H100 or A100:tf32; measure finds this machine's"
        " peaks, and measure:cpu those of one torch device",
    )
    rate: dict[str, Any] = {"type": _amount("bytes a second"), "metavar": "RATE"}
    add(
        "--peak-flops",
        type=_amount("FLOP/s"),
        metavar="RATE",
        help="or for one with this FLOP/s, as 312T",
    )
    add("--bandwidth", **rate, help="and these bytes a second, as 2039G")
    add("--capacity", type=_amount("bytes"), metavar="SIZE", help="and this memory, as 80GB")
    add("--link", **rate, help="the bytes a second that a device sends inside its host, as 450G")
    add("--network", **rate, help="the bytes a second that a device sends to other hosts, as 50G")


def _add_budget_flags(command: argparse.ArgumentParser, is_diff: bool) -> None:
    description = "A limit is an amount (4.2G, 16GiB), or growth over the baseline (+5%, +100M)."
    add = command.add_argument_group("budgets", description).add_argument
    for name, figure in budgets.FIGURES.items():
        add(f"--max-{name}", type=_explaining(figure.parse), metavar="LIMIT", help=figure.meaning)
    if not is_diff:
        add("--baseline", metavar="FILE", help="the saved profile that growth is measured from")
