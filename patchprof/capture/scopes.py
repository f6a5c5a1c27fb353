"""The scopes that are open. They live in a context variable, so they follow asyncio's tasks."""

import itertools
from contextvars import ContextVar
from gc import is_tracked
from types import FrameType
from typing import NamedTuple

# CPython hands a frame to the collector only once it has finished. No hook runs on Ctrl-C, so this
# is how whatever began inside a module's call is found to be over.
has_finished = is_tracked
moments = itertools.count()


class OpenScope(NamedTuple):
    moment: int  # a profile ignores the scopes that were open before it began
    name: str
    frame: FrameType | None  # that of the module call around it


open_scopes: ContextVar[tuple[OpenScope, ...]] = ContextVar("patchprof scopes", default=())


def still_open(since: int = 0) -> tuple[OpenScope, ...]:
    return tuple(s for s in open_scopes.get() if s.moment >= since and not has_finished(s.frame))
