"""``patchprof run``: a script as Python would run it, with a profile around the chosen steps."""

import os
import re
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..api.result import Profile
from ..reports import formats
from ..results.measurements import with_notes
from ..results.records import Note
from ..results.spelling import as_flags
from . import flags
from .budgets import needs_memory
from .console import Console
from .elsewhere import Elsewhere
from .outputs import Outputs
from .script import INTERRUPTED, Script
from .script_imports import AfterTorch, Shadowed
from .status import BAD_INPUT

if TYPE_CHECKING:
    from .steps import StepWatcher

PURPOSE = "profile an unmodified script, and pass on its exit status"


class ScriptInterrupt(KeyboardInterrupt):
    """Ctrl-C ended the script, which has printed its traceback already."""


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("-m", dest="is_module", action="store_true", help="the script is the name of a module")
    add(
        "--steps",
        type=flags.explaining(_steps),
        metavar="N[-M]",
        help="only these optimizer steps, or with no optimizer these model calls (default: all)",
    )
    add("--memory", action="store_true", help="track activations, gradients and the peak")
    add("script", nargs=REMAINDER, help="the script and its arguments, after all flags")
    flags.add_for_a_profile(command)


def _steps(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text.strip())
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= first <= last:
        raise ValueError(f"{text!r} is not a step or a range such as 3-5; the first step is 1")
    return first, last


def main(options: Namespace, console: Console) -> int:
    rank = int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None
    with as_flags():
        outputs = Outputs(options, console, rank=rank)
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    script = Script(command, options.is_module)
    session = _Session(options, outputs, rank, Shadowed(script.folder))
    with AfterTorch(session.begin):
        status = script.run()
    verdict = session.end(status, script.error)
    if script.was_interrupted and status == INTERRUPTED:
        raise ScriptInterrupt
    return status or verdict


class _Session:
    """The profile of one script. It is delivered once, as soon as it is complete.

    All but `end` are called from inside the script, so nothing here raises.
    """

    def __init__(
        self, options: Namespace, outputs: Outputs, rank: int | None, shadowed: Shadowed
    ) -> None:
        self._options, self._outputs, self._rank, self._shadowed = options, outputs, rank, shadowed
        self._process, self._elsewhere = os.getpid(), Elsewhere()
        self._watching, self._recording = ExitStack(), ExitStack()
        self._steps: StepWatcher | None = None
        self._profile: Profile | None = None
        self._has_begun = self._is_delivered = False
        self._status = 0
        self._error: BaseException | None = None  # that which ended the script

    def begin(self) -> None:
        self._has_begun = True
        self._attempt(self._watch_steps if self._options.steps else self._record)

    def end(self, script_status: int, error: BaseException | None) -> int:
        """Returns the exit status for a script that gave none."""
        if not (self._has_begun or self._options.steps):  # it never imported torch
            self.begin()
        self._error = error
        ended = f"the script ended with status {script_status}, so this may be part of its work"
        self._finish(
            *self._elsewhere.threads(), *[Note("script_failed", ended)] * bool(script_status)
        )
        self._watching.close()
        if self._is_forked() or self._profile is not None or self._status:
            return self._status
        done = self._steps.done if self._steps else 0
        self._outputs.console.say(
            f"nothing was profiled: the script ran {done} steps, not {self._options.steps[0]}"
        )
        return BAD_INPUT

    def _watch_steps(self) -> None:
        from ..capture import calibrate
        from .steps import StepWatcher

        calibrate()  # which it would not do under the watcher's hooks
        watcher = StepWatcher(
            self._options.steps, lambda: self._attempt(self._record), self._finish
        )
        self._steps = self._watching.enter_context(watcher)

    def _record(self) -> None:
        from ..api.profiling import recording
        from ..capture import Recorder

        recorder = Recorder(
            {},
            every_thread=True,
            eager=False,
            memory=self._options.memory or needs_memory(self._outputs.limits, self._outputs.codes),
            trace=any(formats.format_of(path) is formats.TRACE for path in self._outputs.paths),
            calls=self._options.by == "call",
        )
        self._profile = self._recording.enter_context(recording(recorder))

    def _finish(self, *notes: Note) -> None:
        """The script may be killed at any time after its chosen steps, so this does not wait."""
        if self._profile is not None and not self._is_delivered:
            self._is_delivered = True
            self._attempt(partial(self._deliver, self._profile, notes))

    def _deliver(self, profile: Profile, last_notes: tuple[Note, ...]) -> None:
        if (error := self._error) is not None:  # so that the profile says what and where
            self._recording.__exit__(type(error), error, error.__traceback__)
        self._recording.close()
        steps = [Note("steps", self._steps.describe())] if self._steps else []
        notes = (*steps, *self._elsewhere.processes(), *last_notes)
        result = with_notes(replace(profile, rank=self._rank), *notes)
        self._status = self._outputs.deliver(result, quiet=bool(self._rank))

    def _attempt(self, action: Callable[[], None]) -> None:
        if not self._is_forked():
            with self._shadowed.standard(), as_flags():
                self._status = self._outputs.attempt(action) or self._status

    def _is_forked(self) -> bool:
        """A child's counts are not the script's, and its outputs would replace them."""
        return os.getpid() != self._process
