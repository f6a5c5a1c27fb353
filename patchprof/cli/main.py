"""``patchprof``: from the arguments to an exit status."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from ..reports.escaping import printable
from ..reports.output import emit
from ..reports.profile import load, merge
from .model import size_model
from .outputs import Outputs, say
from .parser import BAD_INPUT, build_parser

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    command = {"model": size_model, "run": _run, "show": _show, "diff": _diff}[options.command]
    try:
        return command(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if options.traceback:
            raise
        say(_one_line(error))
        return BAD_INPUT


def _one_line(error: Exception) -> str:
    text = printable(" ".join(str(error).split()))
    if isinstance(error, OSError) and error.filename:
        text = printable(f"{error.filename}: {error.strerror}")
    elif not isinstance(error, ValueError | OSError | ImportError | RuntimeError) or not text:
        text = f"{type(error).__name__}: {text} (--traceback shows where)"
    return text if len(text) <= 500 else f"{text[:460]}... (--traceback shows it all)"


def _run(options: Namespace) -> int:
    from .run import run_script

    return run_script(options)


def _show(options: Namespace) -> int:
    outputs = Outputs(options)
    return outputs.deliver(merge(options.files) if options.files[1:] else load(options.files[0]))


def _diff(options: Namespace) -> int:
    from ..reports.comparison import SUFFIXES, compare

    outputs = Outputs(options, SUFFIXES)
    comparison = compare(
        outputs.baseline or options.old, options.new, convention=options.convention
    )
    for path in outputs.paths:
        comparison.save(path)
    emit(comparison.report() + "\n")
    return outputs.judge(comparison.new)
