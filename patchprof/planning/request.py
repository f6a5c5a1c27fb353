"""The options of `plan` beyond those of a sizing. The command line reads this without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..hardware.devices import Peaks
from ..sizing.options import OPTIMIZER_NAMES, ModelOptions, number, option

Device = str | Peaks


@dataclass(frozen=True, kw_only=True)
class PlanOptions(ModelOptions):
    hardware: Device | Sequence[Device]
    optimizer: str = option("adamw-fused", f"{OPTIMIZER_NAMES} (default: adamw-fused)")
    sequence_parallel: bool = option(
        True, "a plan always splits the sequence under --tp", action="store_true"
    )
    tokens: float | str | None = option(
        None, "give days and GPU-hours for this many tokens, such as 1T", metavar="N"
    )
    output: int | None = number("with --decode, the tokens that each request generates")
    concurrency: int | None = number("with --decode, the requests that a replica runs at once")
    rate: float | None = option(
        None, "with --decode, the requests per second to serve", type=float, metavar="N"
    )
    latency: float | None = option(
        None, "with --decode, the most time per output token, such as 50ms", metavar="SECONDS"
    )
    cache_dtype: str | None = option(None, "with --decode, fp8 halves the KV cache", metavar="fp8")
    price: float | Sequence[float] | None = option(
        None, "the price of a GPU-hour; give one for each kind of GPU", metavar="AMOUNT"
    )
    efficiencies: Mapping[str, float] | None = option(
        None,
        "replace one of the estimate's efficiencies, as matmul=0.8; repeat it for more",
        action="append",
        metavar="NAME=VALUE",
    )
