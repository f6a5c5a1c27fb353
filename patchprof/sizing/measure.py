"""`size`: build a model, run it once, and return its profile."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..api import check_model, profile
from ..latency import Latency, measure_latency
from ..reports.profile import Profile
from ..results import names, units
from . import huggingface, specs, training
from .shapes import Input, parse_input
from .values import NeedsValuesError
from .weightless import weightless

_SMALL_MODEL = 2**29  # bytes of weights that are cheap to make for real
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


def size(
    model: str | Module,
    *,
    inputs: Sequence[str | Sequence[int]] | None = None,
    batch: int | None = None,
    seq: int | None = None,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    train: bool = False,
    optimizer: str = "adamw",
    checkpointing: bool | str = False,
    lora: int | None = None,
    lora_targets: Sequence[str] | None = None,
    decode: bool = False,
    repeat: int | None = None,
    trust_remote_code: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> Profile:
    """What one forward pass, training step or decode step of a model costs.

    `model` is a spec such as ``"hf:FOLDER"``, or a module, which is copied and left as it is. It
    runs without weights unless a `device` is given. The other arguments are the flags of
    ``patchprof model``. `progress` is called with the name of each stage.
    """
    numbers = {"batch": batch, "seq": seq, "lora": lora, "repeat": repeat}
    for name, number in numbers.items():
        if number is not None and (not isinstance(number, int) or number < 1):
            raise ValueError(f"{name} is a whole number from 1 up, not {number!r}")
    for is_wrong, problem in (
        (train and decode, "choose either train or decode"),
        (checkpointing and not train, "checkpointing only matters to training; add --train"),
        (checkpointing not in (False, True, "reentrant"), 'checkpointing is True or "reentrant"'),
        (lora_targets and not lora, "give the adapters' rank with --lora"),
        (repeat and device in (None, "meta"), "only a real run can be timed; add --device"),
        (inputs and seq, "give either the inputs' shapes or a length, not both"),
    ):
        if is_wrong:
            raise ValueError(problem)
    if isinstance(inputs, str) or (inputs and isinstance(inputs[0], int)):
        inputs = [inputs]  # type: ignore[list-item]
    given = [parse_input(shape) for shape in inputs or ()]
    if isinstance(model, str):
        source = specs.find(model, trust_remote_code)
    else:
        check_model(model)
        source = specs.existing(model)
    job = _Job(
        source,
        given,
        batch,
        seq,
        None if dtype is None else _dtype(dtype),
        names.check("optimizer", optimizer, training.OPTIMIZERS) if train else None,
        checkpointing,
        (lora, lora_targets) if lora else None,
        decode,
        repeat,
        progress,
    )
    with torch.random.fork_rng(devices=[]):
        try:
            return job.run(_device(device or "meta"))
        except NeedsValuesError as error:
            if device is not None or job.weight_bytes > _SMALL_MODEL:
                raise
            reason = f"{error.finding}, so it ran on the CPU, and the counts hold for random data"
        result = job.run(torch.device("cpu"))
        return replace(result, notes=(*result.notes, reason))


@dataclass
class _Job:
    source: specs.Source
    inputs: list[Input]
    batch: int | None
    seq: int | None
    dtype: torch.dtype | None
    optimizer: str | None  # None: no training
    checkpointing: bool | str
    lora: tuple[int, Sequence[str] | None] | None
    decode: bool
    repeat: int | None
    progress: Callable[[str], None]
    weight_bytes: int = 0

    def run(self, device: torch.device) -> Profile:
        torch.default_generator.manual_seed(0)
        with weightless() if device.type == "meta" else nullcontext() as values:
            self.progress("building the model")
            model = self._build(device)
            if values:
                values.forget(list(model.parameters()))  # how they start says nothing of training
            dropped_layers = self.optimizer and huggingface.turn_off_layer_drop(model)
            inputs = self.inputs or self.source.usual_inputs(model, self.seq)
            if len(inputs) == 1 and getattr(model, "main_input_name", None) == "input_ids":
                inputs = [inputs[0]._replace(name=inputs[0].name or "input_ids")]
            if self.batch:
                inputs = [one._replace(shape=(self.batch, *one.shape[1:])) for one in inputs]
            described = ", ".join(
                f"{one.name or ''} {units.shape(one.shape)}".strip() for one in inputs
            )
            self.progress(f"running on {described}")
            try:
                with torch.no_grad():
                    result = self._measure(model, inputs, device)
            except NeedsValuesError:
                raise
            except (RuntimeError, TypeError, LookupError, AssertionError, AttributeError) as error:
                raise ValueError(
                    f"{type(model).__name__} failed on the input {described} (set it with --input,"
                    " or give a factory whose module makes the other arguments):"
                    f" {type(error).__name__}: {error}"
                ) from error
        subject = "this is one decode step after a prefill of" if self.decode else "the input is"
        notes = [f"{subject} {described}", *_caveats(model, inputs)]
        notes += ["LayerDrop is off, so that every layer counts"] if dropped_layers else []
        notes += values.notes.values() if values else ()
        active = huggingface.active_params(model)
        extras = result.extras | ({"active_params": active} if active else {})
        return replace(result, notes=(*notes, *result.notes), extras=extras)

    def _build(self, device: torch.device) -> Module:
        with torch.device(device):
            model = self.source.build()
            check_model(model)
            model = _copy_on(device, model) if self.source.is_shared else model.to(device)
            if self.dtype:
                model.to(self.dtype)
            if self.lora:
                model = training.with_lora(model, *self.lora)
        if self.checkpointing:
            training.enable_checkpointing(model, reentrant=self.checkpointing == "reentrant")
        self.weight_bytes = sum(
            weight.nbytes for weight in model.parameters() if not is_lazy(weight)
        )
        return model.train(self.optimizer is not None)

    def _measure(self, model: Module, inputs: list[Input], device: torch.device) -> Profile:
        tensors = [(one.name, _tensor(one, model, device)) for one in inputs]
        args = [tensor for name, tensor in tensors if name is None]
        kwargs: dict[str, Any] = {name: tensor for name, tensor in tensors if name}
        kwargs |= huggingface.call_options(model, kwargs, self.optimizer is not None)
        if self.decode:
            return self._measure_decoding(model, kwargs, device)

        def forward() -> Any:
            return model(*args, **kwargs)

        if self.optimizer is None:
            return self._profile(model, device, lambda: forward)
        step = training.training_step(model, forward, self.optimizer)
        with profile(model):  # so that an error can name its module
            step()  # the optimizer's state exists from the second step on

        def prepare() -> Callable[[], None]:
            model.zero_grad()
            return step

        return self._profile(model, device, prepare)

    def _measure_decoding(
        self, model: Any, kwargs: dict[str, Any], device: torch.device
    ) -> Profile:
        if not (hasattr(model, "can_generate") and model.can_generate()):
            raise ValueError(f"{type(model).__name__} does not generate, so it has no decode step")
        with profile(model, memory=True) as prefill:
            output = model(**kwargs | {"use_cache": True})
        call, cache_bytes = huggingface.next_token_call(kwargs, output)
        del output
        # A step grows its cache, so each gets a copy.
        result = self._profile(model, device, lambda: _bound(model, copy.deepcopy(call)))
        extras = {
            "context": kwargs[huggingface.generated_ids(kwargs)].shape[1],
            "prefill_macs": prefill.macs(),
            "prefill_flops": prefill.flops(),
            "prefill_peak_bytes": prefill.peak_bytes or 0,
            "kv_cache_bytes": cache_bytes,
        }
        short = (
            [f"the prefill left {', '.join(prefill.uncounted)} uncounted"]
            if prefill.uncounted
            else []
        )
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
        if self.repeat:
            samples = [
                measure_latency(prepare(), warm_up=0, runs=1).median for _ in range(self.repeat)
            ]
            notes += (f"unprofiled, a run takes {Latency.of(samples)}",)
        return replace(tracked, modules=rows, notes=notes)


def _bound(model: Module, kwargs: dict[str, Any]) -> Callable[[], Any]:
    return lambda: model(**kwargs)


def _copy_on(device: torch.device, model: Module) -> Module:
    """A copy on `device`, made without first copying the weights where they are."""
    moved: dict[int, Any] = {}
    for weight in chain(model.parameters(), model.buffers()):
        if not is_lazy(weight):
            data = weight.detach().to(device, copy=True)
            is_parameter = isinstance(weight, torch.nn.Parameter)
            moved[id(weight)] = (
                torch.nn.Parameter(data, weight.requires_grad) if is_parameter else data
            )
    return copy.deepcopy(model, moved)


def _tensor(described: Input, model: Module, device: torch.device) -> torch.Tensor:
    floating = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    is_ids = (described.name or "").endswith(("_ids", "_mask"))
    usual = torch.int64 if is_ids else next(floating, torch.float32)
    dtype = _dtype(described.dtype) if described.dtype else usual
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(described.shape, device=device).to(dtype)
    value = huggingface.ordinary_token(model) if "input_ids" in (described.name or "") else 1
    return torch.full(described.shape, value, dtype=dtype, device=device)


def _caveats(model: Module, inputs: list[Input]) -> list[str]:
    given = {one.name: one.shape for one in inputs}
    longest, found = huggingface.longest_sequence(model), []
    if longest and given.get("input_ids", (0,))[-1] > longest:
        found.append(f"the input is longer than the {longest:,} positions in the model's config")
    config = getattr(model, "config", None)
    if getattr(config, "quantization_config", None):
        found.append("quantization_config is not applied, so the real weights are smaller")
    if hasattr(config, "vision_config") and "pixel_values" not in given:
        found.append("the input holds no image, so the vision tower's work is not included")
    return found


def _dtype(given: str | torch.dtype) -> torch.dtype:
    known = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}
    name = str(given).lower().removeprefix("torch.")
    return known[names.check("dtype", _DTYPES.get(name, name), known)]


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"torch cannot run on the device {name!r} here; use cpu, or --hardware to estimate"
            f" for a device that you lack ({str(error).splitlines()[0][:60]})"
        ) from error
