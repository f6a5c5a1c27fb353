"""The flags that several commands share, and those that come from a record of options."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from ..reports import formats
from ..results import amounts
from ..results.records import CONVENTIONS, PHASES
from ..results.rows import MAKERS
from ..results.spelling import flag_of
from ..sizing.options import ModelOptions
from . import budgets

PAPER = "format saved tables for a paper: one unit per column, and booktabs in LaTeX"
_CONVENTION = (
    "which operators the FLOPs count: all of them (the default), only matmuls and convolutions, or"
    " those that DeepSpeed or fvcore counts. A MAC is 2 FLOPs, but 1 for fvcore"
)
_Value = TypeVar("_Value")


def explaining(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """argparse hides the message of a ValueError."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def amount(unit: str) -> Callable[[str], int]:
    return explaining(lambda text: amounts.parse_quantity(text, unit=unit))


def add_options(
    command: argparse.ArgumentParser, record: type[ModelOptions], **changes: Mapping[str, object]
) -> None:
    """A flag for each field that has one. `changes` are the command's own settings for some."""
    for option in (one for one in fields(record) if one.metadata):
        settings: dict[str, Any] = {**option.metadata, **changes.get(option.name, {})}
        command.add_argument(flag_of(option.name), dest=option.name, default=None, **settings)


def given_options(options: argparse.Namespace, record: type[ModelOptions]) -> dict[str, Any]:
    """The keywords for the flags of `add_options` that were given."""
    values = {one.name: getattr(options, one.name) for one in fields(record) if one.metadata}
    return {name: value for name, value in values.items() if value is not None}


def add_output(
    add: Callable[..., object], known: Iterable[formats.Format], dest: str = "output"
) -> None:
    *others, last = (format.suffix for format in known if format is not formats.TRACE)
    help = f"also save as {', '.join(others)} or {last}"
    add("-o", "--output", dest=dest, action="append", default=[], metavar="FILE", help=help)


def add_for_a_profile(command: argparse.ArgumentParser) -> None:
    """The flags of a command whose result is a profile."""
    add_selection(add_report(command, formats.OF_PROFILE))
    add = add_budgets(command)
    add(
        "--baseline", metavar="FILE", help="the saved profile that a limit like +5%% is relative to"
    )
    codes = explaining(budgets.parse_codes)
    add("--fail-on", type=codes, metavar="CODE[,CODE...]", help=budgets.FAIL_ON)
    add_hardware(command)


def add_report(
    command: argparse.ArgumentParser, known: Iterable[formats.Format]
) -> Callable[..., object]:
    """Returns the function that adds more flags to the group, as `add_budgets` does."""
    add = command.add_argument_group("report").add_argument
    add_output(add, known)
    add("--convention", choices=CONVENTIONS, default="all", help=_CONVENTION)
    return add


def add_selection(add: Callable[..., object]) -> None:
    add("--by", choices=list(MAKERS), help="what to group the rows by (default: module)")
    add("--depth", type=int, metavar="N", help="show every module down to this depth")
    add("--sort", metavar="COLUMN", help="sort by this column, such as flops or seconds")
    add("--columns", metavar="KEY[,KEY...]", help="the columns to show, such as params,flops")
    add("--phase", choices=PHASES, help="count only this phase")
    add("--match", metavar="TEXT", help="show only names or types that match this text or glob")
    add(
        "--no-fold", dest="fold", action="store_const", const=False, help="list each repeated block"
    )
    add("--skip-masked", action="store_true", help="do not count attention's masked positions")
    add("--paper", action="store_true", help=PAPER)


def add_hardware(command: argparse.ArgumentParser, can_compare: bool = False) -> None:
    add = command.add_argument_group("hardware").add_argument
    add(
        "--hardware",
        action="append" if can_compare else "store",
        metavar="NAME",
        help="estimate time and memory on this device: a name such as H100 or A100:tf32, or a"
        " .json file from patchprof measure. The name measure (or measure:cpu) benchmarks this"
        " machine's device first" + ". With --decode, repeat it to compare several" * can_compare,
    )
    flops: dict[str, Any] = {"type": amount("FLOP/s"), "metavar": "RATE"}
    rate: dict[str, Any] = {"type": amount("bytes a second"), "metavar": "RATE"}
    size: dict[str, Any] = {"type": amount("bytes"), "metavar": "SIZE"}
    add("--peak-flops", **flops, help="instead of --hardware, a device's peak FLOP/s, such as 312T")
    add("--bandwidth", **rate, help="with --peak-flops, its memory bandwidth, such as 2039GB/s")
    add("--capacity", **size, help="with --peak-flops, its memory size, such as 80GB")
    add("--link", **rate, help="GPU-to-GPU bandwidth within a node, one way, such as 450GB/s")
    add("--network", **rate, help="each GPU's bandwidth to other nodes, one way, such as 50GB/s")


def add_budgets(command: argparse.ArgumentParser) -> Callable[..., object]:
    description = "A limit is an amount (4.2G, 16GiB), or growth over the baseline (+5%, +100M)."
    add = command.add_argument_group("budgets", description).add_argument
    for name, figure in budgets.BUDGETS.items():
        add(f"--max-{name}", type=explaining(figure.parse), metavar="LIMIT", help=figure.meaning)
    return add
