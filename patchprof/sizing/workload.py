"""Running a model that is set up: a forward pass, a training step, a prefill or a decode step."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..api.profiling import recording
from ..api.result import Profile
from ..capture import MemoryTracker, Recorder, is_profiling
from ..results.layout import Layout
from ..results.measurements import with_notes
from ..results.records import Note
from ..results.setup import Generation
from ..rules.tensors import tensors_in
from ..timing.benchmark import benchmark, runs_to_time
from . import losses, training, updates
from .buffers import BufferedOptimizer
from .building import Built
from .errors import ImpossibleError
from .families.family import Arguments
from .fusion.tracker import FusingTracker
from .meta.autocast import autocast
from .meta.meta_kernels import map_tensors
from .parallel.context_parallel import attending_over
from .request import BUFFERS, DDP, FP8, Request

Step = Callable[[], object]

_MOST_RUNS = 10  # without `repeat`
_WARM_UP = 1


@dataclass
class Workload:
    built: Built
    request: Request
    device: torch.device

    def measure(self, args: list[object], kwargs: Arguments) -> Profile:
        model, request = self.built.model, self.request
        kwargs = self.built.family.call_options(kwargs, request.train) | kwargs
        if request.decode or request.prefill:
            return self._generation(kwargs)
        if not request.train:
            return self._repeatable(lambda: self._call(model, args, kwargs))
        return self._training(args, kwargs)

    def _training(self, args: list[object], kwargs: Arguments) -> Profile:
        built, request, layout = self.built, self.request, self.request.layout
        if built.head_gives_loss:
            kwargs.pop("labels", None)
        settings: list[training.Setting] = [losses.passing_through] * built.head_gives_loss
        if layout.cp > 1 or layout.sequence_parallel:
            args, kwargs = _share_of_sequence(args, kwargs, layout)
        if built.meshes and layout.cp > 1:
            settings.append(partial(attending_over, built.meshes.context))
        is_plain = request.engine != BUFFERS and not request.passes_only
        call = partial(self._call, args=args, kwargs=kwargs)
        head = built.structure.head and built.structure.modules[built.structure.head]
        vocabulary = getattr(head, "out_features", None)
        result = self._trained(training.Trainer(built.model, call, is_plain, vocabulary, settings))
        is_fp8 = request.precision == FP8 or request.fp8_matmuls
        return updates.in_fp8(result, built.structure) if is_fp8 else result

    def _trained(self, trainer: training.Trainer) -> Profile:
        request, meshes = self.request, self.built.meshes
        copies = meshes and meshes.replicas.group
        shard_over = copies if request.layout.shard == "zero1" else None
        is_lazy_model = any(map(is_lazy, trainer.weights))
        if is_lazy_model:
            trainer.step()
        if request.passes_only:
            trainer.drop_gradients()
        elif request.engine == BUFFERS:
            trainer.optimizer = self._buffered(trainer.weights)
        elif request.engine == DDP and copies:
            trainer.replicate(copies)
            trainer.warm_up(request.optimizer, shard_over)
        elif self.device.type == "meta" and not is_lazy_model:
            trainer.warm_up(request.optimizer, shard_over, is_quick=True)
            result = self._update(trainer)
            if not trainer.has_unused_weights:  # which would have no state in a real run
                return result
            trainer.warm_up(request.optimizer, shard_over)
        else:
            trainer.warm_up(request.optimizer, shard_over)
        return self._update(trainer)

    def _buffered(self, weights: Sequence[Tensor]) -> BufferedOptimizer:
        request, meshes, structure = self.request, self.built.meshes, self.built.structure
        copies = dict.fromkeys(weights, meshes and meshes.replicas.group)
        for name in structure.experts:
            trained = (w for w in structure.modules[name].parameters() if w.requires_grad)
            copies |= dict.fromkeys(trained, meshes and meshes.expert_replicas.group)
        is_sharded = request.layout.shard not in (None, "ddp")
        return BufferedOptimizer(request.optimizer, copies, request.has_master_copy, is_sharded)

    def _update(self, trainer: training.Trainer) -> Profile:
        """Without weights, only the micro-batches that differ are run."""
        count, engine = self.request.micro_batches, self.request.engine
        if count == 1 or self.device.type != "meta":
            return self._repeatable(partial(trainer.step, count))
        trainer.runner.zero_grad()
        # The first makes the gradients, unless they have buffers. Under DDP, the last reduces them.
        earlier = [] if engine == BUFFERS else [(self._counted(trainer.accumulate), 1)]
        if engine == DDP and count > 2:
            earlier.append((self._counted(trainer.accumulate), count - 2))
        left = count - sum(times for _, times in earlier)
        return updates.accumulated(self._counted(trainer.finish), left, earlier)

    @property
    def _is_benchmarked(self) -> bool:
        """A run that went to the CPU only for want of values was not asked for its time."""
        is_asked = self.request.device is not None and self.device.type != "meta"
        return is_asked and not is_profiling()

    def _call(self, runner: Module, args: list[object], kwargs: Arguments) -> object:
        with autocast(self.device, self.built.autocast):
            return runner(*args, **kwargs)

    def _counted(self, step: Step) -> Profile:
        model = self.built.model
        tracker = MemoryTracker()
        if self.request.compile:
            head = self.built.family.output_head() if self.request.has_eager_loss else None
            tracker = FusingTracker(model, self.device, () if head is None else (model, head))
        with recording(Recorder({"": model}, shapes=True, observers=[tracker])) as result:
            step()
        return replace(result, timed=False, device="meta") if self.device.type == "meta" else result

    def _repeatable(self, step: Step) -> Profile:
        return (
            self._benchmark(step, self._runs(step)) if self._is_benchmarked else self._counted(step)
        )

    def _runs(self, step: Step) -> int:
        self.request.progress("timing")
        return self.request.repeat or runs_to_time(step, _MOST_RUNS)

    def _benchmark(self, step: Step, runs: int) -> Profile:
        return benchmark(step, self.built.model, runs=runs, warm_up=_WARM_UP, memory=True)

    def _generation(self, kwargs: Arguments) -> Profile:
        family, outputs = self.built.family, []
        kwargs = kwargs | family.prefill_options(self.request.prefill)
        prefill = self._counted(lambda: outputs.append(self._call(family.model, [], kwargs)))
        following = family.next_step(kwargs, outputs.pop())
        generation = Generation(context=following.context, kv_cache_bytes=following.cache_bytes)
        if not self.request.decode:
            return replace(prefill, generation=generation)
        generation = generation._replace(
            prefill_macs=prefill.macs(),
            prefill_flops=prefill.flops(),
            prefill_peak_bytes=prefill.peak_bytes or 0,
        )
        result, notes = self._decode_step(following.call), family.idle_notes(prefill)
        if missed := ", ".join(prefill.uncounted):
            notes.append(Note("prefill_uncounted", f"the prefill left {missed} uncounted"))
        return with_notes(replace(result, generation=generation), *notes)

    def _decode_step(self, call: Arguments) -> Profile:
        """A step grows its cache, so each timed one gets a copy that was made beforehand."""
        model = self.built.model
        if not self._is_benchmarked:
            return self._counted(lambda: self._call(model, [], call))
        runs = self._runs(lambda: self._call(model, [], copy.deepcopy(call)))
        calls = list(_copies(call, _WARM_UP + 3 * runs + 5))  # the most that benchmark makes
        timed = self._benchmark(lambda: self._call(model, [], calls.pop()), runs)
        calls.clear()
        alone = self._counted(lambda: self._call(model, [], call))  # the copies held the old cache
        peaks = "peak_bytes", "peak_bytes_by_device", "allocator_peak_bytes"
        explained = "at_peak", "memory_timeline"
        return replace(timed, **{name: getattr(alone, name) for name in peaks + explained})


def _share_of_sequence(
    args: list[object], kwargs: Arguments, layout: Layout
) -> tuple[list[object], Arguments]:
    """A context-parallel rank's. The sequence is the second dimension of the first input."""
    first = next(tensors_in((args, kwargs)))
    length = first.shape[1] if first.dim() > 1 else 1
    if length % (ranks := layout.cp * (layout.tp if layout.sequence_parallel else 1)):
        raise ImpossibleError(f"a sequence of {length:,} cannot be split evenly over {ranks} GPUs")

    def share(tensor: Tensor) -> Tensor:
        is_sequence = tensor.shape[1:2] == (length,)
        return tensor[:, : length // layout.cp].contiguous() if is_sequence else tensor

    return map_tensors(share, (args, kwargs))


def _copies(value: Arguments, count: int) -> Iterator[Arguments]:
    """Deep copies that share one copy of the tensors."""
    memo: dict[int, object] = {}
    copy.deepcopy(value, memo)
    tensors = {key: one for key, one in memo.items() if isinstance(one, torch.Tensor)}
    return (copy.deepcopy(value, dict(tensors)) for _ in range(count))
