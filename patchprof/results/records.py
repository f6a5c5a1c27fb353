"""The plain records that a profile is made of. ``docs/file-format.rst`` describes each field."""

from typing import NamedTuple

FORWARD, RECOMPUTE, BACKWARD, OPTIMIZER = PHASES = ("forward", "recompute", "backward", "optimizer")
CONVENTIONS = ("all", "matmul", "deepspeed", "fvcore")
MODULE, SCOPE, OUTSIDE = ROLES = ("module", "scope", "outside")
TRAINABLE, FROZEN, BUFFER = WEIGHT_ROLES = ("trainable", "frozen", "buffer")
BLOCK, SUMMARY, BENCHMARK, SIZING = KINDS = ("block", "summary", "benchmark", "sizing")
COLLECTIVE, UNKNOWN = "collective", "unknown"  # two kinds of operator
OUTSIDE_NAME = "(outside)"
# The codes of the notes that other stages look for
INPUT_NOTE = "input"  # it only names a sizing's input
LEFT_WHOLE_NOTE = "left_whole"  # the share of the weights that tensor parallelism does not split
RAISED_NOTE, OUT_OF_MEMORY_NOTE = "raised", "out_of_memory"  # what the block raised, and where

Shape = tuple[int, ...]


class Note(NamedTuple):
    """An assumption or a limit that a reader must know. Programs read the code, never the text."""

    code: str
    text: str


class Operator(NamedTuple):
    """What is known of an operator that was called."""

    kind: str
    deepspeed: bool  # whether the "deepspeed" convention includes it
    reason: str = ""  # why calls to it went uncounted, if any did
    advice: str = ""  # a rule that would price them, for the user to paste and complete

    @property
    def takes_rule(self) -> bool:
        """False for work that is only known to have run, such as a compiled graph's."""
        return bool(self.advice) or self.kind != UNKNOWN


class Work(NamedTuple):
    """Calls that one row itself made to one operator, in one phase, precision and set of scopes."""

    phase: str
    op: str
    calls: int
    macs: int
    flops: int
    bytes: int
    uncounted: int
    dtype: str
    precision: str = ""  # of its products, such as "tf32"
    group_size: int = 0  # the ranks in a collective
    within: tuple[str, ...] = ()  # the scopes that were open, outermost first
    masked_macs: int = 0  # those of `macs` that are for attention's masked pairs
    unread_masks: int = 0  # calls whose masked pairs are not known
    fvcore_flops: int = 0  # fvcore's terms for norms, pooling and resizing
    activations: int = 0  # the elements that its products put out
    seconds: float | None = None  # known only to a benchmark
    peak_bytes: int = 0  # the most alive on the main device after any of them, if that was tracked
    axis: str = ""  # a collective's: the name of its dimension in a device mesh, such as "tp"
    group_stride: int = 1  # how many ranks apart a collective's neighbours are
    unaligned_macs: int = 0  # those of `macs` whose sizes do not suit tensor cores
    vector_macs: int = 0  # those of `macs` in depthwise convolutions, or attention with one query
    nhwc_macs: int = 0  # those of `macs` in convolutions of channels-last tensors
    tiled_macs: int = 0  # what attention's `macs` amount to in whole tiles, or 0 if not known
    fused_calls: int = 0  # those of `calls` that a sizing fused into another's kernel
    syncs: int = 0  # those of `calls` for which the host must wait for a GPU
    score_bytes: int = 0  # those of `bytes` that are attention's scores, if memory was tracked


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
    """A module, a scope or the work outside both. Only its times include its children."""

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
    input_shapes: tuple[Shape, ...] = ()
    seconds_within: dict[str, dict[str, float]] = {}  # by each scope in which the row ran
    in_graph: bool = False  # whether it ran inside a compiled graph, whose time `seconds` lacks
    is_unused: bool = False  # memory was tracked, and its own forward work reached no loss
    syncs_in_library: bool = False  # it has syncs, and its forward is an installed library's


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
    fvcore_flops: int = 0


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


class Kernel(NamedTuple):
    """A kernel that compiled code launched for the same modules. Its figures are for one run."""

    name: str
    phase: str
    modules: tuple[str, ...]  # whose work it does. Empty if that is not known.
    is_fused: bool  # whether the compiler wrote it, or else it is a library's
    calls: int
    seconds: float


class GraphBreak(NamedTuple):
    """A place at which compiled code goes back to Python."""

    modules: tuple[str, ...]  # the innermost that it is in
    where: str  # a file and a line
    reason: str


class Timing(NamedTuple):
    """The runs of a benchmark that had no profiler in them. Times are seconds a run."""

    median: float
    low: float  # the lower and upper quartiles
    high: float
    runs: int
    step_calls: int  # how often the step ran in all, for every purpose
    idle_seconds: float | None = None  # in which an accelerator ran no kernel
    samples: int | None = None  # in the batch, if the model's input shows that
    tokens: int | None = None  # for generate, the new ones
    processor: str = ""  # the host's
    threads: int | None = None  # those that torch used on the host
    first_token_seconds: float | None = None  # if the step generates
    generates: bool = False
    has_gradients: bool | None = None  # whether autograd was recording when the model ran
    kernels: tuple[Kernel, ...] = ()  # those of compiled code, the slowest first
    graph_breaks: tuple[GraphBreak, ...] = ()


class OptimizerUse(NamedTuple):
    """A class of optimizer that stepped."""

    type: str
    could_fuse: bool  # it takes ``fused=True``, and was not given it
    steps: int


class Padding(NamedTuple):
    """What the masks that went into a model say of its tokens."""

    module: str  # the outermost that got one
    shape: Shape  # of the last
    tokens: int  # in all of them
    padded: int


class Memory(NamedTuple):
    """Bytes by use, each at its largest. What was not tracked is None."""

    trainable: int
    frozen: int
    buffers: int
    gradients: int | None
    optimizer_state: int | None
    activations: int | None
    saved: int | None
    peak: int | None
