"""``patchprof run``: a script as Python would run it, with a profile around the chosen steps."""

import importlib.util
import os
import runpy
import sys
import traceback
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..api import recording
from ..capture.calibration import calibrate
from ..capture.recorder import Recorder
from ..reports.profile import TRACE_SUFFIX, Profile, path_for_rank
from .elsewhere import Elsewhere
from .outputs import Outputs, say
from .parser import BAD_INPUT
from .steps import StepWatcher


def run_script(options: Namespace) -> int:
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    _check_script(command, options.is_module)
    outputs = Outputs(options)
    rank = int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None
    wants_trace = any(path.name.endswith(TRACE_SUFFIX) for path in outputs.paths)
    if rank is not None:
        paths = outputs.paths or [Path("patchprof.json").absolute()]
        outputs.paths = [path_for_rank(path, rank) for path in paths]
    memory = options.memory or "memory" in outputs.limits
    made: list[Profile] = []
    process, elsewhere = os.getpid(), Elsewhere()
    with ExitStack() as cleanup, ExitStack() as live:

        def start() -> None:
            extras = {"memory": memory, "trace": wants_trace, "calls": options.by == "call"}
            made.append(live.enter_context(recording(Recorder({}, every_thread=True, **extras))))

        if options.steps:
            calibrate(Recorder)  # which it would not do under the watcher's hooks
            steps = cleanup.enter_context(StepWatcher(options.steps, start, live.close))
        else:
            start()
        status = _execute(command, options.is_module)
    if os.getpid() != process:  # the script forked, and its child has come to the end
        return status
    if not made:
        say(f"nothing was profiled: the script ran {steps.done} steps, not {steps.first}")
        return status or BAD_INPUT
    notes = [steps.describe()] if options.steps else []
    notes += elsewhere.notes()
    if status:
        notes.append(f"the script ended with status {status}, so this may be part of its work")
    result = replace(made[0], rank=rank, notes=(*made[0].notes, *notes))
    try:
        verdict = outputs.deliver(result, quiet=bool(rank))
    except (OSError, ValueError) as error:  # the run may have been long, so its numbers are shown
        result.show()
        say(str(error))
        verdict = BAD_INPUT
    return status or verdict


def _check_script(command: list[str], is_module: bool) -> None:
    if not command:
        raise ValueError("name the script to run, as in: patchprof run train.py --epochs 1")
    sys.path[0] = os.getcwd() if is_module else str(Path(command[0]).resolve().parent)
    if is_module and importlib.util.find_spec(command[0].partition(".")[0]) is None:
        raise ValueError(f"there is no module {command[0]!r}")
    if not is_module and not os.path.exists(command[0]):
        raise ValueError(f"there is no script {command[0]}; for a module, add -m")


def _execute(command: list[str], is_module: bool) -> int:
    """The exit status that Python would give."""
    sys.argv = list(command)
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
