"""The plain records that a profile is made of. ``docs/file-format.rst`` describes each field."""

from typing import NamedTuple

FORWARD, RECOMPUTE, BACKWARD, OPTIMIZER = PHASES = ("forward", "recompute", "backward", "optimizer")
CONVENTIONS = ("all", "matmul", "deepspeed")
MODULE, SCOPE, OUTSIDE = ROLES = ("module", "scope", "outside")
TRAINABLE, FROZEN, BUFFER = WEIGHT_ROLES = ("trainable", "frozen", "buffer")
COLLECTIVE = "collective"
OUTSIDE_NAME = "(outside)"

Shape = tuple[int, ...]


class Operator(NamedTuple):
    """What is known of an operator that was called."""

    kind: str
    deepspeed: bool  # whether the "deepspeed" convention includes it
    reason: str = ""  # why calls to it went uncounted, if any did


class Work(NamedTuple):
    """The calls that one row itself made to one operator in one phase."""

    phase: str
    op: str
    calls: int
    macs: int
    flops: int
    bytes: int
    uncounted: int
    dtype: str


class Weight(NamedTuple):
    """A parameter or buffer that a module holds directly."""

    name: str
    key: int  # tied weights share it
    role: str
    shape: Shape
    dtype: str
    whole: int  # elements, however they are spread over ranks
    local: int  # elements on this rank
    bytes: int
    expert_ranks: int = 0  # the size of its expert-parallel group, if it has one
    gradient_bytes: int = 0
    state_bytes: int = 0


class Row(NamedTuple):
    """A module, a scope or the work outside both. Only ``seconds`` includes its children."""

    name: str
    type: str
    role: str
    depth: int
    calls: int
    seconds: dict[str, float]
    work: tuple[Work, ...]
    weights: tuple[Weight, ...]
    output_shapes: tuple[Shape, ...] = ()
    activation_bytes: int = 0
    saved_bytes: int = 0


class Call(NamedTuple):
    """One operator call."""

    module: str
    phase: str
    op: str
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    dtype: str
    macs: int
    flops: int


class Span(NamedTuple):
    """One call of a module, scope, backward pass or optimizer step, on the host's clock."""

    module: str
    phase: str
    thread: str
    start: float
    seconds: float
    flops: int


class Rank(NamedTuple):
    """The totals of one of the profiles in a merge."""

    rank: int
    macs: int
    flops: int
    local_params: int
    seconds: float | None
    peak_bytes: int | None


class Memory(NamedTuple):
    """Bytes by use. What was not tracked is None."""

    trainable: int
    frozen: int
    buffers: int
    gradients: int | None
    optimizer_state: int | None
    activations: int | None
    saved: int | None
    peak: int | None
