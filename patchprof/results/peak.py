"""The records that explain a peak. ``docs/file-format.rst`` describes each field."""

from typing import NamedTuple

from .records import Shape

WEIGHTS, BUFFERS, GRADIENTS, STATE = "weights", "buffers", "gradients", "optimizer"
UPDATE, KV_CACHE, INPUTS, SAVED = "optimizer_temporary", "kv_cache", "inputs", "saved"
SCORES, LOSS, TEMPORARY, OTHER = "attention_scores", "loss", "temporary", "other"
BY_TOKEN = (INPUTS, KV_CACHE, SAVED, SCORES, LOSS, TEMPORARY)  # those that grow with the batch
# What reports call each use of memory, from the longest-lived to the shortest
USES = {
    WEIGHTS: "weights",
    BUFFERS: "buffers",
    STATE: "optimizer state",
    OTHER: "other older tensors",
    INPUTS: "inputs",
    KV_CACHE: "KV cache",
    GRADIENTS: "gradients",
    SAVED: "saved for backward",
    SCORES: "attention scores",
    LOSS: "logits and loss",
    UPDATE: "optimizer temporaries",
    TEMPORARY: "temporaries and outputs",
}


class LiveTensor(NamedTuple):
    """A tensor that is alive at the peak. Its views share its bytes, and are not listed."""

    module: str  # the one that made it, or that holds the weight it belongs to
    shape: Shape
    dtype: str
    bytes: int
    use: str
    op: str = ""  # the operator that made it, if that was seen


class Peak(NamedTuple):
    """When the most memory is alive on the main device, and what it holds then.

    Attributes:
        phase: with `module` and `op`, the operator call that reaches the peak.
        module: the name of its row.
        op: the name of its operator.
        by_use: the bytes of each use that has any. They add up to the profile's ``peak_bytes``.
        tensors: the largest, each with its ``module``, ``shape``, ``dtype``, ``bytes`` and ``use``.
        by_phase: the highest that memory gets in each phase.
        untouched_bytes: on CUDA, what the allocator held at the end beyond the tensors that the
            block touched.
    """

    phase: str
    module: str
    op: str
    by_use: dict[str, int]
    tensors: tuple[LiveTensor, ...] = ()
    by_phase: dict[str, int] = {}
    untouched_bytes: int | None = None


class Moment(NamedTuple):
    """The memory just after one kernel: the highest of its phase in a stretch of the run."""

    position: int  # the kernels that ran before it
    phase: str
    module: str
    op: str
    by_use: dict[str, int]
    seconds: float | None = None  # on the clock of the spans, if there is a trace

    @property
    def bytes(self) -> int:
        return sum(self.by_use.values())

    def held(self, *uses: str) -> int:
        return sum(self.by_use.get(use, 0) for use in uses)
