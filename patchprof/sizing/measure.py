"""`size`: build a model, run it once, and return its profile."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..api import check_model, profile
from ..latency import Latency, measure_latency
from ..reports.profile import Profile
from . import arguments, configs, huggingface, pending_compat, specs, training
from .autocast import autocast
from .building import Built, build, set_up
from .quantization import SCHEMES
from .request import Request
from .shapes import Input, parse_inputs
from .values import NeedsValuesError
from .weightless import weightless

_SMALL_MODEL = 2**29  # bytes of weights that are cheap to make for real

Progress = Callable[[str], None]


def size(
    model: str | Module,
    *,
    inputs: Any = None,
    batch: int | None = None,
    seq: int | None = None,
    image: str | Sequence[int] | int | None = None,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    train: bool = False,
    optimizer: str = "adamw",
    checkpointing: bool | str = False,
    lora: int | None = None,
    lora_targets: Sequence[str] | None = None,
    decode: bool = False,
    gpus: int | None = None,
    shard: str | None = None,
    tp: int | None = None,
    repeat: int | None = None,
    trust_remote_code: bool = False,
    progress: Progress = lambda stage: None,
) -> Profile:
    """What one forward pass, training step or decode step of a model costs.

    `model` is a spec such as ``"hf:FOLDER"``, or a module, which is copied and left as it is. It
    runs without weights unless a `device` is given. `inputs` are shapes, or real arguments as a
    tensor, a tuple or a mapping. With several `gpus` the profile is the first one's, and `batch`
    is one replica's. The other arguments are the flags of ``patchprof model``. `progress` is
    called with the name of each stage.
    """
    options = {name: value for name, value in locals().items() if name not in ("model", "progress")}
    return run(model, Request(**options), progress)


def run(model: str | Module, request: Request, progress: Progress = lambda stage: None) -> Profile:
    given = parse_inputs(request.inputs)
    if isinstance(model, str):
        source = specs.find(model, request.trust_remote_code, request.layers)
    else:
        check_model(model)
        source = specs.existing(model)
    job = _Job(source, request, given, progress)
    with torch.random.fork_rng(devices=[]):
        try:
            result = job.run(_device(request.device or "meta"))
        except NeedsValuesError as error:
            if not job.can_run_for_real:
                raise
            reason = f"{error.finding}, so it ran on the CPU, and the counts hold for random data"
            result = job.run(torch.device("cpu"))
            result = replace(result, notes=(*result.notes, reason))
    if request.layers:
        result.extras |= _whole_pattern(model, request, result)
    return result


def _whole_pattern(spec: Any, request: Request, result: Profile) -> dict[str, int]:
    """How the layers repeat in the model that was cut short."""
    if not (isinstance(spec, str) and spec.startswith("hf:") and "layers" in result.extras):
        raise ValueError("only a transformers config with one stack of layers can be cut short")
    return configs.whole_pattern(spec.removeprefix("hf:"), request.trust_remote_code)


@dataclass
class _Job:
    source: specs.Source
    request: Request
    inputs: list[Input]
    progress: Progress
    can_run_for_real: bool = False

    def run(self, device: torch.device) -> Profile:
        request = self.request
        torch.default_generator.manual_seed(0)
        with ExitStack() as setting:
            if request.ranks > 1:
                setting.enter_context(pending_compat.fake_world(request.ranks))
            values = None
            if device.type == "meta":
                values = setting.enter_context(weightless(mixed=request.mixed is not None))
            self.progress("building the model")
            model = build(self.source, device)
            self.can_run_for_real = _is_cheap_for_real(model, request)
            if values:
                values.adopt(model)
            inputs, guesses = self._inputs(model, device)
            built = set_up(model, request, device)
            if values:
                values.adopt(model)  # with its adapters and shards
            described = arguments.describe(inputs)
            self.progress(f"running on {described}")
            try:
                with torch.no_grad():
                    result = self._measure(
                        built, *arguments.make(inputs, model, device, values), device
                    )
            except NeedsValuesError:
                raise
            except (RuntimeError, TypeError, LookupError, AssertionError, AttributeError) as error:
                raise ValueError(
                    f"{type(model).__name__} failed on the input {described} (set it with --input,"
                    " or give a factory whose module makes the other arguments):"
                    f" {type(error).__name__}: {error}"
                ) from error
        subject = "this is one decode step after a prefill of" if request.decode else "the input is"
        notes = [f"{subject} {described}", *guesses, *_caveats(model, inputs), *built.notes]
        notes += [] if request.decode else dict.fromkeys(_idle_towers(model, result))
        notes += values.notes.values() if values else ()
        return replace(
            result,
            notes=(*notes, *result.notes),
            extras=_figures(model, request, inputs) | result.extras,
            setup=_choices(built, request),
        )

    def _inputs(self, model: Module, device: torch.device) -> tuple[list[Input], tuple[str, ...]]:
        """With what the report should say of them."""
        inputs = self.inputs
        notes: tuple[str, ...] = ()
        if not inputs:
            call = partial(arguments.call_with, model, device)
            guesses = self.source.guesses(model, self.request, call)
            inputs, notes, _ = arguments.first_that_runs(guesses, model, device)
        elif device.type != "meta" and any(map(arguments.is_made_up_index, inputs)):
            notes = ("the integers in the input are made up, and a cost may depend on them",)
        if len(inputs) == 1 and getattr(model, "main_input_name", None) == "input_ids":
            inputs = [inputs[0]._replace(name=inputs[0].name or "input_ids")]
        batch = self.request.batch
        return arguments.with_batch(inputs, batch) if batch else inputs, notes

    def _measure(
        self, built: Built, args: list[Any], kwargs: dict[str, Any], device: torch.device
    ) -> Profile:
        request, model = self.request, built.model
        kwargs = huggingface.call_options(model, kwargs, request.train) | kwargs

        def call(runner: Module, *args: Any, **kwargs: Any) -> Any:
            with autocast(device, built.autocast):
                return runner(*args, **kwargs)

        if request.decode or request.prefill:
            return self._measure_generation(model, call, kwargs, device)
        if not request.train:
            return self._profile(model, device, lambda: lambda: call(model, *args, **kwargs))
        trainer = training.Trainer(model, lambda runner: call(runner, *args, **kwargs))
        if built.needs_ddp:
            trainer.replicate(built.meshes.copies)
        shard_over = built.meshes.copies if request.sharding == "zero1" else None
        trainer.warm_up(request.optimizer, shard_over)

        def prepare() -> Callable[[], None]:
            model.zero_grad()
            return trainer.step

        return self._profile(model, device, prepare)

    def _measure_generation(
        self, model: Any, call: Callable[..., Any], kwargs: dict[str, Any], device: torch.device
    ) -> Profile:
        kwargs = kwargs | huggingface.prefill_options(model, self.request.prefill)
        with profile(model, memory=True) as prefill:
            output = call(model, **kwargs)
        following, cache_bytes = huggingface.next_token_call(kwargs, output)
        del output
        context = kwargs[huggingface.generated_ids(kwargs)].shape[1]
        extras = {"context": context, "kv_cache_bytes": cache_bytes}
        if not self.request.decode:
            return replace(prefill, extras=extras, timed=False, device=device.type)

        def prepare() -> Callable[[], Any]:
            own = copy.deepcopy(following)  # a step grows its cache
            return lambda: call(model, **own)

        result = self._profile(model, device, prepare)
        extras |= {
            "prefill_macs": prefill.macs(),
            "prefill_flops": prefill.flops(),
            "prefill_peak_bytes": prefill.peak_bytes or 0,
        }
        missed = ", ".join(prefill.uncounted)
        short = [f"the prefill left {missed} uncounted"] if missed else []
        short += dict.fromkeys(_idle_towers(model, prefill))
        return replace(result, extras=extras, notes=(*result.notes, *short))

    def _profile(self, model: Module, device: torch.device, prepare: Callable[[], Any]) -> Profile:
        run = prepare()
        with profile(model, memory=True) as tracked:
            run()
        if device.type == "meta":
            return replace(tracked, timed=False, device="meta")
        self.progress("timing")
        run = prepare()
        with profile(model) as timed:  # warm by now, and free of the memory tracking's cost
            run()
        rows = tuple(
            row._replace(seconds=timed[row.name].seconds if row.name in timed else {})
            for row in tracked
        )
        notes = tracked.notes
        if repeat := self.request.repeat:
            samples = [measure_latency(prepare(), warm_up=0, runs=1).median for _ in range(repeat)]
            notes += (f"unprofiled, a run takes {Latency.of(samples)}",)
        return replace(tracked, modules=rows, notes=notes)


def _is_cheap_for_real(model: Module, request: Request) -> bool:
    is_packed = request.quantize in SCHEMES or request.optimizer == "adamw-8bit"
    if request.device or request.ranks > 1 or is_packed:
        return False
    weights = (weight for weight in model.parameters() if not is_lazy(weight))
    return sum(weight.nbytes for weight in weights) <= _SMALL_MODEL


def _figures(model: Module, request: Request, inputs: list[Input]) -> dict[str, int]:
    shapes = {one.name: one.shape for one in inputs}
    ids = shapes.get("input_ids") or shapes.get("decoder_input_ids") or ()
    batch = next((one.shape[0] for one in inputs if one.shape), 1)
    pattern = huggingface.layer_pattern(model)
    figures = {
        "gpus": request.ranks,
        "tp": request.tensor_ranks,
        "batch": batch,
        "seq": ids and ids[-1],
        "tokens": ids and batch * (1 if request.decode else ids[-1]),
        "lora": request.lora,
        "layers": pattern.get("all_layers"),
        "active_params": huggingface.active_params(model),
    }
    known = {name: figure for name, figure in figures.items() if figure}
    return known | pattern | huggingface.head_counts(model)


def _choices(built: Built, request: Request) -> dict[str, str]:
    tasks = {"train": request.train, "decode": request.decode, "prefill": request.prefill}
    style = "reentrant" if request.checkpointing == "reentrant" else "non-reentrant"
    choices = {
        "task": next((task for task, is_chosen in tasks.items() if is_chosen), "forward"),
        "precision": built.precision,
        "quantize": built.quantized,
        "optimizer": request.train and request.optimizer,
        "checkpointing": request.checkpointing and style,
        "shard": request.sharding,
    }
    return {name: choice for name, choice in choices.items() if isinstance(choice, str)}


def _caveats(model: Module, inputs: list[Input]) -> list[str]:
    ids = next((one.shape for one in inputs if one.name == "input_ids"), ())
    longest = huggingface.longest_sequence(model)
    if longest and ids and ids[-1] > longest:
        return [f"the input is longer than the {longest:,} positions in the model's config"]
    return []


def _idle_towers(model: Module, result: Profile) -> list[str]:
    """Notes on the models inside a transformers model that its input never reached."""
    idle: list[str] = []
    for name, module in model.named_modules():
        is_new = name in result and not name.startswith(tuple(f"{other}." for other in idle))
        if is_new and hasattr(module, "main_input_name"):
            idle += [] if any(row.calls for row in result.walk(name)) else [name]
    return [
        "the input holds no image, so the vision tower's work is not included"
        if re.search("vision|visual", name)
        else f"the input never reaches {name}, so its work is not included"
        for name in idle
    ]


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"torch cannot run on the device {name!r} here; use cpu, or --hardware to estimate"
            f" for a device that you lack ({str(error).splitlines()[0][:60]})"
        ) from error
