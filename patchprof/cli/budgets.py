"""Limits on what a model may cost, for continuous integration."""

import re
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import NamedTuple

from ..advice import CODES, FROM_COUNTS
from ..api.result import Profile
from ..hardware import devices
from ..hardware.devices import Peaks
from ..reports import advising
from ..reports.escaping import printable
from ..results import amounts, changes, circumstances, names, units
from ..results.measurements import Measurements, timeline_of

_MOST_BLAMED = 5
_ANY = "any"
FAIL_ON = f"fail on advice with one of these codes, such as host_sync, or on {_ANY}"


class Limit(NamedTuple):
    text: str
    amount: int = 0
    times_baseline: Fraction = Fraction(0)  # zero for an absolute limit


class Budget(NamedTuple):
    meaning: str
    field: str  # in a module's own figures
    unit: str
    show: Callable[[float], str] = units.count

    def parse(self, text: str) -> Limit:
        text = text.strip()
        is_growth = text.startswith("+")
        percent = re.fullmatch(r"\+?\s*([\d.,]{1,20})\s*(%|percent)", text)
        if not percent:
            amount = amounts.parse_quantity(text.removeprefix("+"), unit=self.unit)
            return Limit(text, amount, Fraction(is_growth))
        growth = amounts.parse_number(percent[1], text) / 100
        if growth >= 1 and not is_growth:
            raise ValueError(
                f"{text!r} is ambiguous; write +{text} for that much growth, or"
                f" +{float(100 * growth - 100):g}% for that share of the baseline"
            )
        return Limit(text, 0, 1 + growth)


BUDGETS = {
    "flops": Budget("fail above this many FLOPs", "flops", "FLOPs"),
    "macs": Budget("fail above this many MACs", "macs", "MACs"),
    "params": Budget("fail above this many parameters", "params", "parameters"),
    "memory": Budget(
        "fail above this peak, or weights if no peak is known", "bytes", "bytes", units.size
    ),
}


def _total(profile: Measurements, name: str, convention: str) -> int:
    if name == "memory":
        return sum(profile.memory()[:3]) if profile.peak_bytes is None else profile.peak_bytes
    return profile.flops(convention=convention) if name == "flops" else getattr(profile, name)()


def breaches(
    profile: Measurements, limits: dict[str, Limit], baseline: Measurements | None, convention: str
) -> list[str]:
    """A paragraph for each limit that is broken, or that cannot be shown to hold."""
    found = []
    for name, limit in limits.items():
        show, total = BUDGETS[name].show, _total(profile, name, convention)
        base = baseline if limit.times_baseline else None
        if base and name != "params":  # which no input changes
            _check_alike(base, profile)
        if base and name == "memory" and (base.peak_bytes is None) != (profile.peak_bytes is None):
            raise ValueError(
                "only one of the two profiles tracked memory, so they cannot be compared"
            )
        allowed = limit.amount + limit.times_baseline * (
            _total(base, name, convention) if base else 0
        )
        if total > allowed:
            blamed = _to_blame(profile, base, BUDGETS[name], convention)
            found.append(
                f"over budget: {name} {show(total)}, which is {show(float(total - allowed))} above"
                f" the limit of {show(float(allowed))} ({limit.text}){blamed}"
            )
        elif not total and name in ("flops", "macs") and not profile.flops():
            found.append(f"the {name} budget cannot be checked, since no work was seen")
        elif profile.uncounted and name in ("flops", "macs"):
            missing = printable(", ".join(profile.uncounted))
            found.append(
                f"the {name} budget cannot be checked, since these are uncounted: {missing}"
            )
    return found


def parse_codes(text: str) -> tuple[str, ...]:
    codes = [code.strip() for code in text.split(",")]
    checked = [names.check("advice code", code, [*CODES, _ANY]) for code in codes]
    return CODES if _ANY in checked else tuple(checked)


def needs_memory(limits: Collection[str], codes: Collection[str]) -> bool:
    return "memory" in limits or not set(codes) <= set(FROM_COUNTS)


def advice_breaches(
    profile: Profile, codes: Collection[str], device: str | Peaks | None
) -> list[str]:
    """A line for each piece of advice with one of the codes, and for those left unchecked."""
    if device is None and not devices.is_known(profile.device):
        raise ValueError("advice is for a device, so --fail-on needs --hardware")
    found = [
        printable(f"over budget: {advising.sentence(one, profile)}")
        for one in profile.advice(device)
        if one.code in codes
    ]
    if not timeline_of(profile) and (blind := [c for c in codes if c not in FROM_COUNTS]):
        found.append(f"{', '.join(blind)} cannot be checked, since memory was not tracked")
    return found


def has_unknown_input(
    profile: Measurements, limits: dict[str, Limit], baseline: Measurements
) -> bool:
    """Whether a limit on growth rests on an input that one of the two did not record."""
    grows = any(limit.times_baseline for name, limit in limits.items() if name != "params")
    return grows and None in map(circumstances.input_of, (profile, baseline))


def _check_alike(baseline: Measurements, profile: Measurements) -> None:
    """Growth over a baseline of a larger job would pass unseen."""
    unlike = circumstances.differences(baseline, profile)
    for name in (name for name in (circumstances.INPUT, circumstances.TASK) if name in unlike):
        old, new = unlike[name]
        raise ValueError(
            f"the baseline's {name} is {old}, but this one's is {new}, so growth cannot be judged;"
            " save a baseline of the same job"
        )


def _to_blame(
    profile: Measurements, baseline: Measurements | None, figure: Budget, convention: str
) -> str:
    """The modules that grew most, or with no baseline those that cost most themselves."""
    if baseline:
        own = {
            change.name: change.delta
            for change in changes.module_changes(baseline, profile, convention)
        }
    else:
        own = changes.own_figures(profile, convention)
    costs = {name: getattr(figures, figure.field) for name, figures in own.items()}
    worst = sorted(costs, key=costs.__getitem__, reverse=True)[:_MOST_BLAMED]
    sign = "+" if baseline else ""
    return "".join(
        f"\n  {printable(name) or '(model)'}: {sign}{figure.show(costs[name])}"
        for name in worst
        if costs[name] > 0
    )
