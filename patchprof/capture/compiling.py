"""Compiled code hides its operators, so it runs eagerly while any profile is live.

Export and control flow (``cond``, ``scan``) are the exceptions. They need Dynamo to be correct, so
around them torch is as it was, and the fallback alone counts.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from . import internals
from .patching import FUNCTIONS, METHODS
from .swap import Site, Swap
from .threads import Process, local


@contextmanager
def _letting_dynamo_run() -> Iterator[None]:
    with EAGER.paused(), FUNCTIONS.paused(), METHODS.paused():
        try:
            local.state.needs_dynamo += 1
            yield
        finally:
            local.state.needs_dynamo -= 1


@contextmanager
def _without_hooks() -> Iterator[None]:
    """A strict export fails if any global hook is set."""
    recorders = Process.recorders
    try:
        for recorder in recorders:
            recorder.hooks.remove()
        yield
    finally:
        with Process.lock:
            for recorder in recorders:
                recorder.hooks.remove()
                if recorder.is_live:
                    recorder.hooks.register()


def _stance() -> list[Site]:
    owner, name, eager = internals.eager_stance()
    return [Site(owner, name, getattr(owner, name), eager)]


def _exceptions() -> list[Site]:
    control_flow, export = internals.dynamo_entry_points()
    enter_control_flow, run_export = getattr(*control_flow), getattr(*export)

    @contextmanager
    def enter() -> Iterator[None]:
        with _letting_dynamo_run(), enter_control_flow():
            yield

    return [
        Site(*control_flow, enter_control_flow, enter),
        Site(*export, run_export, _letting_dynamo_run()(_without_hooks()(run_export))),
    ]


EAGER, EXCEPTIONS = Swap(_stance), Swap(_exceptions)
