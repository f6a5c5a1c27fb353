"""Methods that a user's rule prices as a whole, since the dispatcher cannot see their kernels."""

import functools
import inspect
from typing import Any

from ..rules.custom import Method
from .swap import Site, Swap
from .threads import local


@functools.cache
def swap_for(method: Method) -> Swap:
    return Swap(lambda: [_site(method)])


def _site(method: Method) -> Site:
    original = inspect.getattr_static(method.owner, method.attribute)
    function = getattr(method.owner, method.attribute)

    @functools.wraps(function)
    def priced(*args: Any, **kwargs: Any) -> Any:
        thread = local.state
        stacks = [stack for stack in thread.stacks if method.name in stack.recorder.rules]
        if thread.busy:
            stacks = []
        try:
            for stack in stacks:
                stack.muted += 1
            result = function(*args, **kwargs)
        finally:
            for stack in stacks:
                stack.muted -= 1
        for stack in stacks:
            thread.unobserved(stack.record, method.name, args, kwargs, result)
        return result

    return Site(
        method.owner,
        method.attribute,
        original,
        staticmethod(priced) if isinstance(original, staticmethod) else priced,
    )
