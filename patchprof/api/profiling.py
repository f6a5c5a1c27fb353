"""The native API: `profile` and `scope`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.nn import Module

from ..capture import Recorder, Scope, take_snapshot
from ..rules.tensors import tensors_in
from .result import Profile


class UncountedError(RuntimeError):
    """A strict profile met operators for which it has no formula."""

    def __init__(self, profile: Profile) -> None:
        listed = "; ".join(
            f"{op} x{calls} ({profile.operators[op].reason})"
            for op, calls in profile.uncounted.items()
        )
        rules = "".join(
            f"\n  {a}" for op in profile.uncounted if (a := profile.operators[op].advice)
        )
        takes_rules = any(profile.operators[op].takes_rule for op in profile.uncounted)
        how = f". Give each a formula with @patchprof.rule{rules}" * takes_rules
        super().__init__(f"uncounted operators: {listed}{how}")
        self.profile = profile

    def __reduce__(self) -> Any:
        return type(self), (self.profile,)


def profile(
    *models: Module | Mapping[str, Module] | Any,
    memory: bool = False,
    calls: bool | int = False,
    trace: bool | int = False,
    rules: Mapping[Any, Callable[..., Any]] | None = None,
    strict: bool = False,
    eager: bool = True,
) -> AbstractContextManager[Profile]:
    """Measure the block. The `Profile` is filled in when the block ends, however it ends.

    Args:
        models: one model, several, a dictionary that names them, or a pipeline that holds them.
            Any other module that the block calls gets a tree of its own.
        memory: track shapes, tensors saved for backward, gradients, optimizer state and
            the peak. It is slower.
        calls: list each operator call, up to this many (True: 100,000).
        trace: record each module call for a Chrome trace, up to this many (True: 100,000).
        rules: formulas for this profile alone, keyed as for `patchprof.rule`.
        strict: raise `UncountedError` at the end of the block if anything went uncounted.
        eager: run compiled code eagerly, which gives each module its own time and memory. With
            False it stays compiled, and is counted from its graphs.
    """
    return _profiling(
        by_label(models), strict, rules=rules, calls=calls, trace=trace, memory=memory, eager=eager
    )


@contextmanager
def _profiling(models: dict[str, Module], strict: bool, **options: Any) -> Iterator[Profile]:
    with recording(Recorder(models, **options)) as result:
        yield result
    if strict and result.uncounted:
        raise UncountedError(result)


@contextmanager
def recording(recorder: Recorder) -> Iterator[Profile]:
    result = Profile.__new__(Profile)
    failure: BaseException | None = None
    recorder.start()
    try:
        yield result
    except (Exception, KeyboardInterrupt) as error:
        failure = error
        raise
    finally:
        recorder.stop()
        vars(result).update(vars(take_snapshot(recorder, failure)[0]))
        del failure  # its traceback holds this frame, and the cycle would keep the user's tensors


def by_label(given: tuple[Any, ...]) -> dict[str, Module]:
    models = [model for model in given if model is not None]
    if models[1:] and isinstance(models[0], Module) and any(True for _ in tensors_in(models[1:])):
        raise TypeError(
            "profile() measures a with block, and takes no batch. To run a model on one, use"
            " patchprof.summary(model, batch)"
        )
    if len(models) == 1:
        models = [_parts_of_pipeline(models[0]) or models[0]]
    if len(models) == 1 and isinstance(models[0], Mapping):
        labelled = {str(label): model for label, model in models[0].items()}
    elif len(models) == 1:
        labelled = {"": models[0]}
    else:
        kinds = [type(model).__name__ for model in models]
        repeats = [kinds[: position + 1].count(kind) for position, kind in enumerate(kinds)]
        labels = [kind if n == 1 else f"{kind}#{n}" for kind, n in zip(kinds, repeats, strict=True)]
        labelled = dict(zip(labels, models, strict=True))
    for model in labelled.values():
        check_model(model)
    return labelled


def _parts_of_pipeline(holder: object) -> dict[str, Module]:
    if isinstance(holder, Module | Mapping | type):
        return {}
    parts = getattr(holder, "__dict__", {}).items()
    return {name: part for name, part in parts if isinstance(part, Module)}


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"the model must be a torch.nn.Module, not {got}")


def scope(name: str) -> Any:
    """Give code that is no module a row of its own. Works in ``with``, and as a decorator.

    A module that is called inside the scope keeps its own row, and ``within=name`` adds all up.
    A scope follows its asyncio task. With no profile live, it does nothing.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'a scope needs a name, as in scope("sampling"); got {name!r}')
    return Scope(name)
