"""A server on some GPUs, under a steady load: each request that ends is replaced by a new one."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from ..api.result import Profile
from ..hardware import devices
from ..hardware.estimate import Estimate, likely_time
from .cluster import Cluster
from .server import Server

WIDTHS = (1, 2, 4, 8, 16, 32)  # the GPUs that a replica may have
_BETWEEN_STEPS = 0.4e-3  # seconds, in which a server samples tokens and schedules the next step
_PREFILL_SHARE = 0.9  # of a prefill's own time, since it shares a pass with a decode step


@dataclass
class Replica:
    server: Server
    cluster: Cluster
    output: int | None  # the tokens that a request generates. None counts decoding alone.

    def __post_init__(self) -> None:
        self.step = cache(lambda batch: self._estimate(self.server.decode(batch)))
        self.first_token = self._estimate(self.server.prefill()).seconds
        self._prefill_a_token = self.first_token / self.output if self.output else 0.0

    def _estimate(self, work: Profile) -> Estimate:
        peaks = devices.peaks_for(work, self.cluster.device)
        return likely_time(work, peaks, self.cluster.efficiencies, is_server=True)

    def causes(self, batch: int) -> tuple[float, float, float]:
        """A token's seconds in compute, in communication, and in the others' prefills."""
        step = self.step(batch)
        sending = step.parts["communication"]
        stall = (batch - 1) * _PREFILL_SHARE * self._prefill_a_token
        return step.seconds - sending + _BETWEEN_STEPS, sending, stall

    def token_seconds(self, batch: int) -> float:
        return sum(self.causes(batch))

    def tokens_per_second(self, batch: int) -> float:
        return batch / (self.token_seconds(batch) + self._prefill_a_token)

    def holds(self, batch: int) -> bool:
        return self.cluster.holds(self.server.peak_bytes(batch))


def last_good(most: int, is_good: Callable[[int], bool]) -> int:
    """The largest batch up to `most` that is good, or 0."""
    return bisect_left(range(1, most + 1), True, key=lambda batch: not is_good(batch))
