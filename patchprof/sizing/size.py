"""`size`: build a model, run it once, and return its profile."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..api.profiling import check_model
from ..api.result import Profile
from ..results.layout import Layout
from ..results.measurements import with_notes
from ..results.records import INPUT_NOTE, SIZING, Note
from ..results.setup import ModelInput
from ..results.spelling import either, spelled
from . import arguments, budget, findings, pipeline
from .building import build, set_up
from .errors import NeedsValuesError, WeightlessError, blaming, name_of
from .families import factories, specs
from .families.family import Family, Source
from .inputs import Input, parse_inputs
from .isolation import isolated
from .meta.values import KnownValues
from .meta.weightless import weightless
from .options import SizeOptions, taking, values_of
from .request import Request
from .structure import Structure
from .workload import Workload

if TYPE_CHECKING:
    from .parallel.world import Meshes

_MADE_UP = Note(
    "made_up_input", "the integers in the input are made up, and a cost may depend on them"
)


@taking(SizeOptions)
def size(model: str | Module, options: SizeOptions) -> Profile:
    """What one forward pass, training step or decode step of a model costs.

    `model` is a spec such as ``"hf:FOLDER"``, or a module, which is copied and left as it is. It
    runs without weights unless a `device` is given. `inputs` are shapes, or real arguments as a
    tensor, a tuple or a mapping. With several `gpus` the profile is the first one's, and `batch`
    is one replica's. In a pipeline it is that of the stage with the highest peak. The other
    arguments are the flags of ``patchprof model``. `progress` is called with the name of each
    stage of the work.
    """
    return run(model, Request(**values_of(options, SizeOptions)))


def survey(model: str | Module, request: Request) -> Structure:
    """Of the model as it is built, which is not run."""
    source = _source(model, request)
    with isolated(), weightless() as values, values.forgetting_large():
        return Structure(build(source, torch.device("meta")))


def _source(model: str | Module, request: Request) -> Source:
    if isinstance(model, str):
        return specs.find(model, request)
    check_model(model)
    return factories.existing(model)


def run(model: str | Module, request: Request) -> Profile:
    source = _source(model, request)
    job = _Job(source, request)
    with isolated():
        try:
            return job.run(_device(request.device or "meta"))
        except NeedsValuesError as error:
            if not job.can_run_for_real:
                raise
            return job.run_for_values(error)


@dataclass
class _Job:
    source: Source
    request: Request
    can_run_for_real: bool = False
    values: KnownValues | None = None  # of the latest run without weights

    def run_for_values(self, cause: NeedsValuesError) -> Profile:
        """On the CPU, within bounds, since nobody asked for it."""
        if self.values and self.values.largest > budget.MOST_BYTES:
            raise budget.too_costly(cause) from cause
        notice = f"{cause.finding}, so it will run on the CPU, and stop at {budget.BOUNDS}"
        logging.getLogger("patchprof").warning("patchprof: %s", notice)
        self.request.progress("running on the CPU, since the model needs real values")
        try:
            with budget.Budget(cause):
                result = self.run(torch.device("cpu"))
        except WeightlessError:
            raise cause from None
        reason = f"{cause.finding}, so it ran on the CPU, and the counts hold for random data"
        return with_notes(result, Note("ran_on_cpu", reason))

    def run(self, device: torch.device) -> Profile:
        request = self.request
        torch.default_generator.manual_seed(0)
        with ExitStack() as setting:
            meshes = setting.enter_context(_world(request.layout))
            values = setting.enter_context(weightless()) if device.type == "meta" else None
            self.values = values
            request.progress("building the model")
            with blaming("the model cannot be cut short") if request.layers else nullcontext():
                family = build(self.source, device)
            self.can_run_for_real = _is_cheap_for_real(family.model, request)
            if values:
                values.adopt(family.model)
            inputs, notes = self._inputs(family, device)
            built = set_up(family, request, device, values, meshes)
            if values:
                values.adopt(family.model)  # with its adapters and shards
            given = findings.input_of(inputs, request)
            request.progress(f"running on {given}")
            with torch.no_grad(), blaming(_failure(family.model, given)):
                args, kwargs = arguments.make(inputs, family, device, values, request.given_dtype)
                result = Workload(built, request, device).measure(args, kwargs)
        result = findings.with_whole_shapes(result, built)
        subject = "this is one decode step after a prefill of" if request.decode else "the input is"
        notes = [Note(INPUT_NOTE, f"{subject} {given}"), *notes, *family.input_notes(inputs)]
        notes += built.notes + ([] if request.decode else family.idle_notes(result))
        notes += values.notes.values() if values else ()
        result = replace(result, input=given, asked=findings.setup_of(built, request))
        notes += family.work_notes(result) + findings.assumptions(request)
        if request.layout.pp > 1:
            result = pipeline.fullest_stage(result, built.structure.blocks, request)
        return replace(
            result,
            kind=SIZING,
            coded_notes=(*notes, *result.coded_notes),
            layout=request.layout,
            model_facts=findings.facts_of(family, values),
        )

    def _inputs(self, family: Family, device: torch.device) -> tuple[list[Input], list[Note]]:
        """With what the report should say of them."""
        inputs = parse_inputs(self.request.inputs)
        notes: tuple[Note, ...] = ()
        if not inputs:
            guesses = family.guesses(self.request, partial(arguments.call_with, family, device))
            inputs, notes, _ = arguments.first_that_runs(guesses, family, device)
        elif device.type != "meta" and any(map(arguments.is_made_up_index, inputs)):
            notes = (_MADE_UP,)
        inputs, batch = family.with_names(inputs), self.request.batch
        return arguments.with_batch(inputs, batch, device) if batch else inputs, list(notes)


def _world(layout: Layout) -> AbstractContextManager["Meshes | None"]:
    if layout.gpus == 1:
        return nullcontext()
    from .parallel.world import fake_world  # importing torch's engines takes a second

    return fake_world(layout)


def _failure(model: Module, given: ModelInput) -> str:
    return (
        f"{name_of(model)} failed on the input {given} (set it with {spelled('inputs')}, or"
        " give a factory whose module makes the other arguments)"
    )


def _is_cheap_for_real(model: Module, request: Request) -> bool:
    if request.device or request.layout.gpus > 1 or request.is_packed:
        return False
    weights = (weight for weight in model.parameters() if not is_lazy(weight))
    return sum(weight.nbytes for weight in weights) <= budget.MOST_WEIGHTS


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"torch cannot run on the device {name!r} here; use cpu, or"
            f" {either('estimated_seconds', '--hardware')} to estimate for a device that you lack"
            f" ({str(error).splitlines()[0][:60]})"
        ) from error
