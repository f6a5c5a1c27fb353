"""What a sizing is asked to run, checked before any model is built."""

import math
from dataclasses import dataclass

import torch

from ..results import names
from ..results.layout import SHARDINGS, Layout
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
_PRECISIONS = ("bf16-mixed", "fp16-mixed", "bf16", "fp16", "fp32")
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
_OUT_OF_SCOPE = {"pipeline": "pp", "context": "cp", "expert": "ep"}
_SPLITTING = ["tp"]  # each is an option of that name


@dataclass(frozen=True, kw_only=True)
class Request(SizeOptions):
    """The options of `size`, each choice in one spelling, and two short cuts for the planner."""

    layers: int | None = None  # build only this many of the model's layers
    prefill: bool = False  # build the cache, and give logits for the last position only

    def __post_init__(self) -> None:
        for name in ("batch", "seq", "lora", "repeat", "gpus", "layers", *_SPLITTING):
            number = getattr(self, name)
            if number is not None and (type(number) is not int or number < 1):
                raise ValueError(f"{spelled(name)} takes a whole number from 1 up, not {number!r}")
        for name, most in (("seq", MOST_SEQ), ("batch", MOST_BATCH)):
            if (getattr(self, name) or 0) > most:
                raise ValueError(f"the limit for {spelled(name)} is {most:,}")
        _refuse_other_parallelism(self.shard)
        vars(self).update(
            precision=_choice("precision", self.precision, _PRECISIONS),
            quantize=_choice("quantization", self.quantize, (*SCHEMES, "none")),
            optimizer=_choice("optimizer", str(self.optimizer), tuple(OPTIMIZERS)),
            shard=_choice("sharding", self.shard, SHARDINGS),
        )
        self._check_combinations()
        if (self.gpus or 0) % math.prod(self._splits.values()):
            given = " times ".join(spelled(axis, n) for axis, n in self._splits.items() if n > 1)
            raise ImpossibleError(f"{given} does not divide the {self.gpus} GPUs")

    def _check_combinations(self) -> None:
        is_real = self.device is not None and str(self.device) != "meta"
        has_inputs, dtype, gpus = (
            bool(parse_inputs(self.inputs)),
            self.weight_dtype,
            self.layout.gpus,
        )
        is_pure = self.precision is not None and not self.mixed
        train, device = spelled("train", True), spelled("device")
        for is_wrong, problem in (
            (
                self.train and (self.decode or self.prefill),
                f"choose either {train} or {spelled('decode', True)}",
            ),
            (
                self.checkpointing and not self.train,
                f"checkpointing only matters to training; add {train}",
            ),
            (
                self.checkpointing not in (False, True, "reentrant"),
                "write " + " or ".join(spelled("checkpointing", on) for on in (True, "reentrant")),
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
                self.shard and not self.gpus,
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

    @property
    def layout(self) -> Layout:
        replicas = max((self.gpus or 1) // math.prod(self._splits.values()), 1)
        are_joined = replicas > 1 and (self.train or self.shard == "fsdp")
        return Layout(
            **self._splits, dp=replicas, shard=(self.shard or "ddp") if are_joined else None
        )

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
        return parse_dtype(self.precision.removesuffix("-mixed")) if self.precision else None

    @property
    def given_dtype(self) -> torch.dtype | None:
        """The type that either option names."""
        return self.weight_dtype or self.precision_dtype

    @property
    def mixed(self) -> torch.dtype | None:
        """The type that matmuls and convolutions run in, if the precision is mixed."""
        return self.precision_dtype if str(self.precision).endswith("-mixed") else None


def parse_dtype(given: str | torch.dtype) -> torch.dtype:
    known = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}
    known |= {name: kind for kind, name in SHORT_NAMES.items()}
    return known[names.check("dtype", str(given).lower().removeprefix("torch."), known)]


def _choice(what: str, given: object, known: tuple[str, ...]) -> str | None:
    if given is None:
        return None
    name = str(given).strip().lower().replace("_", "-")
    return names.check(what, _SYNONYMS[name] if _SYNONYMS.get(name) in known else name, known)


def _refuse_other_parallelism(shard: object) -> None:
    name = str(shard).lower()
    for kind, short in _OUT_OF_SCOPE.items():
        if name == short or name.startswith(kind):
            raise ValueError(
                f"{kind} parallelism is out of scope; sizing has {', '.join(SHARDINGS)} and tp"
            )
