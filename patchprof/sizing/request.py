"""What a sizing is asked to run, checked before any model is built."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from ..results import names
from ..results.layout import AXES, DP, EP, GRID, SHARDINGS, TP, Layout
from ..results.setup import DECODE, FORWARD_PASS, PREFILL, TRAIN
from ..results.spelling import spelled
from .errors import ImpossibleError
from .inputs import Sides, parse_image, parse_inputs
from .limits import MOST_BATCH, MOST_GPUS, MOST_SEQ
from .optimizers import OPTIMIZERS
from .options import SizeOptions
from .quantization.schemes import SCHEMES

SHORT_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
MASTER, FP8 = "bf16-master", "fp8-mixed"
_PRECISIONS = ("bf16-mixed", "fp16-mixed", FP8, MASTER, "bf16", "fp16", "fp32")
_CHECKPOINTING: dict[str, bool | str] = {
    **{"none": False, "false": False, "full": True, "true": True},
    **{style: style for style in ("selective", "reentrant")},
}
# What joins the replicas and holds the gradients: torch's two engines, or buffers like Megatron's
DDP, FSDP, BUFFERS = "DDP", "FSDP", "buffers"
# Lightning's and DeepSpeed's spellings
_SYNONYMS = {
    "16-mixed": "fp16-mixed",
    "bf16-true": "bf16",
    "16-true": "fp16",
    "32-true": "fp32",
    "32": "fp32",
    "zero3": "fsdp",
    "fsdp2": "fsdp",
    **{f"zero-{stage}": name for stage, name in enumerate(SHARDINGS)},
}
_SPLITTING = [axis for axis in GRID if axis != DP]  # each is an option of that name
_COUNTS = (
    *("batch", "seq", "lora", "repeat", "gpus", "layers", "accumulation", "global_batch"),
    *("shard_group", "virtual_stages", "ep", *_SPLITTING),
)
_LIMITS = {
    **dict.fromkeys(("seq", "output"), MOST_SEQ),
    **dict.fromkeys(("batch", "accumulation", "global_batch", "concurrency"), MOST_BATCH),
}
_FOR_TRAINING = (
    *("checkpointing", "accumulation", "global_batch", "chunked_loss", "sequence_parallel"),
    *("cp", "pp"),
)


@dataclass(frozen=True, kw_only=True)
class Request(SizeOptions):
    """The options of `size`, each choice in one spelling, and short cuts for the planner."""

    layers: int | None = None  # build only this many of the model's layers
    prefill: bool = False  # as a server does it: with fused attention, and only the last logits
    fp8_matmuls: bool = False  # as fp8-mixed has, whatever the precision
    eager_loss: bool = False  # as `has_eager_loss` says, whatever the layout
    passes_only: bool = False  # let each gradient go as soon as it is made, and step nothing

    def __post_init__(self) -> None:
        for name in _COUNTS:
            check_count(name, getattr(self, name))
        _refuse_an_axis(self.shard)
        style = _choice("checkpointing", self.checkpointing or "none", tuple(_CHECKPOINTING))
        vars(self).update(
            precision=_choice("precision", self.precision, _PRECISIONS),
            quantize=_choice("quantization", self.quantize, (*SCHEMES, "none")),
            optimizer=_choice("optimizer", str(self.optimizer), tuple(OPTIMIZERS)),
            shard=None if self.shard == "none" else _choice("sharding", self.shard, SHARDINGS),
            checkpointing=_CHECKPOINTING[str(style)],
        )
        self._check_training()
        self._check_combinations()
        self._check_layout()

    def _check_training(self) -> None:
        asked = [name for name in _FOR_TRAINING if _is_set(getattr(self, name))]
        asked += [f"the precision {self.precision}"] * (self.precision in (MASTER, FP8))
        if asked and not self.train:
            name = spelled(asked[0]) if asked[0] in _FOR_TRAINING[1:] else asked[0]
            raise ValueError(f"{name} only matters to training; add {spelled('train', True)}")

    def _check_layout(self) -> None:
        layout, group = self.layout, self.shard_group or 1
        splits = " times ".join(spelled(axis, n) for axis, n in self._splits.items() if n > 1)
        samples = (self.batch or 1) * layout.dp
        for is_wrong, problem in (
            (
                (self.gpus or 0) % math.prod(self._splits.values()),
                f"{splits} does not divide the {self.gpus} GPUs",
            ),
            (
                layout.gpus // layout.pp % layout.ep,
                f"{spelled('ep', layout.ep)} does not divide the {layout.gpus // layout.pp} GPUs"
                + " of a stage" * (layout.pp > 1),
            ),
            (
                layout.copies % group,
                f"{spelled('shard_group', group)} does not divide the {layout.copies} replicas",
            ),
            (
                self.global_batch and self.global_batch != samples * self.micro_batches,
                f"{spelled('global_batch', self.global_batch)} cannot be made of"
                f" {self.accumulation or 'whole'} micro-batches of {self.batch or 1} on each of"
                f" {layout.dp} replicas",
            ),
            (
                layout.virtual_stages > 1 and self.micro_batches % layout.pp,
                f"an interleaved pipeline takes its micro-batches in rounds of {layout.pp}, and"
                f" there are {self.micro_batches}",
            ),
        ):
            if is_wrong:
                raise ImpossibleError(problem)

    def _check_combinations(self) -> None:
        is_real = self.device is not None and str(self.device) != "meta"
        has_inputs, dtype, gpus = (
            bool(parse_inputs(self.inputs)),
            self.weight_dtype,
            self.layout.gpus,
        )
        is_pure = self.precision is not None and not self._is_mixed
        train, device = spelled("train", True), spelled("device")
        for is_wrong, problem in (
            (
                self.train and (self.decode or self.prefill),
                f"choose either {train} or {spelled('decode', True)}",
            ),
            (
                self.sequence_parallel and not self.tp,
                f"the sequence is split over tensor-parallel ranks; add {spelled('tp')}",
            ),
            (
                _is_set(self.virtual_stages) and not _is_set(self.pp),
                f"only a pipeline has virtual stages; add {spelled('pp')}",
            ),
            (
                self.shard_group and self.shard not in ("zero2", "fsdp"),
                f"only zero2 and fsdp shard within groups; add {spelled('shard', 'fsdp')}",
            ),
            (
                is_real and self.precision == FP8,
                f"FP8 training is sized without weights; drop {device}",
            ),
            (
                self.lora_targets and not self.lora,
                f"give the adapters' rank with {spelled('lora')}",
            ),
            (self.repeat and not is_real, f"only a real run can be timed; add {device}"),
            (
                self.compile and is_real,
                f"fusion is worked out without weights; drop {device}, or time the compiled model"
                " with patchprof.benchmark",
            ),
            (has_inputs and self.seq, "give either the inputs' shapes or a length, not both"),
            (self.sides and has_inputs, "give either the inputs' shapes or an image, not both"),
            (
                is_pure and dtype not in (None, self.precision_dtype),
                f"the precision {self.precision} and the dtype {dtype} disagree; give one",
            ),
            (
                self.shard and not self.gpus and gpus == 1,
                f"say how many GPUs to shard over, with {spelled('gpus')}",
            ),
            (gpus > MOST_GPUS, f"the limit is {MOST_GPUS:,} GPUs"),
            (
                self.shard in ("zero1", "zero2") and not self.train,
                f"{self.shard} shards only what training keeps; add {train}",
            ),
            (is_real and gpus > 1, f"several GPUs are sized without weights; drop {device}"),
            (
                is_real and self.is_packed,
                f"quantised weights and optimizers are sized without weights; drop {device}",
            ),
        ):
            if is_wrong:
                raise ValueError(problem)

    @property
    def _splits(self) -> dict[str, int]:
        return {axis: getattr(self, axis) or 1 for axis in _SPLITTING}

    @cached_property
    def layout(self) -> Layout:
        sizes: dict[str, Any] = {**self._splits, EP: self.ep or 1}
        replica = Layout(**sizes, virtual_stages=self.virtual_stages or 1)
        gpus = self.gpus or replica.pp * math.lcm(replica.tp * replica.cp, replica.ep)
        layout = replica._replace(dp=max(gpus // replica.gpus, 1))
        are_joined = layout.copies > 1 and (self.train or self.shard == "fsdp")
        return layout._replace(
            shard=(self.shard or "ddp") if are_joined else None,
            sequence_parallel=self.sequence_parallel and layout.tp > 1,
            shard_group=self.shard_group if self.shard_group != layout.copies else None,
        )

    @property
    def micro_batches(self) -> int:
        at_once = (self.batch or 1) * self.layout.dp
        return self.accumulation or max((self.global_batch or 0) // at_once, 1)

    @cached_property
    def engine(self) -> str | None:
        """In a pipeline, FSDP gathers the weights and reduces the gradients only once an update."""
        layout = self.layout
        if layout.pp > 1:
            return BUFFERS
        if layout.shard in ("zero2", "fsdp"):
            return FSDP
        is_plain_tp = [*layout.splits] == [TP] and not layout.sequence_parallel
        if self.precision != MASTER and not layout.splits:
            return layout.shard and DDP
        if self.precision != MASTER and is_plain_tp and self.micro_batches == 1:
            return layout.shard and FSDP  # in shards of one, since DDP takes no split weights
        return BUFFERS if self.train else None

    @property
    def has_master_copy(self) -> bool:
        """Whether the weights are 16-bit, and the optimizer steps a float32 copy of them."""
        is_fsdp = self.shard in ("zero2", "fsdp")
        return self.engine == BUFFERS and (self._is_mixed and is_fsdp or self.precision == MASTER)

    @property
    def has_eager_loss(self) -> bool:
        """Under FSDP and in Megatron blocks are fused one by one, and a whole loss is not."""
        return not self.chunked_loss and (self.eager_loss or self.engine in (FSDP, BUFFERS))

    @property
    def _is_mixed(self) -> bool:
        return str(self.precision).endswith(("-mixed", "-master"))

    @property
    def task(self) -> str:
        tasks = {TRAIN: self.train, DECODE: self.decode, PREFILL: self.prefill}
        return next((task for task, is_chosen in tasks.items() if is_chosen), FORWARD_PASS)

    @property
    def sides(self) -> Sides:
        return None if self.image is None else parse_image(self.image)

    @property
    def is_packed(self) -> bool:
        """Whether it asks for tensors that only a sizing without weights can stand in for."""
        return self.quantize in SCHEMES or self.optimizer == "adamw-8bit"

    @property
    def weight_dtype(self) -> torch.dtype | None:
        return parse_dtype(self.dtype) if self.dtype else None

    @property
    def precision_dtype(self) -> torch.dtype | None:
        name = self.precision and self.precision.partition("-")[0].replace("fp8", "bf16")
        return parse_dtype(name) if name else None

    @property
    def given_dtype(self) -> torch.dtype | None:
        """The type that either option names."""
        return self.weight_dtype or self.precision_dtype

    @property
    def mixed(self) -> torch.dtype | None:
        """The type that matmuls and convolutions run in, if the weights are kept in float32."""
        return self.precision_dtype if self._is_mixed and not self.has_master_copy else None


def check_count(name: str, number: object) -> None:
    if number is None:
        return
    if type(number) is not int or number < 1:
        raise ValueError(f"{spelled(name)} takes a whole number from 1 up, not {number!r}")
    if number > _LIMITS.get(name, number):
        raise ValueError(f"the limit for {spelled(name)} is {_LIMITS[name]:,}")


@cache
def parse_dtype(given: str | torch.dtype) -> torch.dtype:
    known = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}
    known |= {name: kind for kind, name in SHORT_NAMES.items()}
    return known[names.check("dtype", str(given).lower().removeprefix("torch."), known)]


def _choice(what: str, given: object, known: tuple[str, ...]) -> str | None:
    if given is None:
        return None
    name = str(given).strip().lower().replace("_", "-")
    return names.check(what, _SYNONYMS[name] if _SYNONYMS.get(name) in known else name, known)


def _is_set(option: object) -> bool:
    """A count of 1 asks for nothing."""
    return option is True or option not in (None, False, 1)


def _refuse_an_axis(shard: object) -> None:
    name = str(shard).lower()
    for axis, (title, *_) in AXES.items():
        if axis != DP and (name == axis or name.startswith(title.split()[0])):
            raise ValueError(f"{title}ism is no sharding; give its size with {spelled(axis)}")
