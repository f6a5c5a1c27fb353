"""The commands. The command reference in the docs is made from this parser."""

import argparse
from typing import Any, NoReturn

from .. import __version__
from . import diff, measure, model, plan, run, show
from .status import BAD_INPUT, OVER_BUDGET

# Each has its PURPOSE, add_flags(parser), and main(options, console), which gives the exit status.
_COMMANDS = {
    "model": model,
    "plan": plan,
    "run": run,
    "show": show,
    "diff": diff,
    "measure": measure,
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"patchprof: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="patchprof",
        description="What a PyTorch model costs, module by module.",
        epilog=f"Exit status: 0, {BAD_INPUT} for bad input, {OVER_BUDGET} if over budget.",
    )
    parser.add_argument("--version", action="version", version=f"patchprof {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        purpose = module.PURPOSE
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
        )
        module.add_flags(command)
        command.add_argument(
            "--traceback", action="store_true", help="show an error's full traceback"
        )
        command.set_defaults(main=module.main)
    return parser
