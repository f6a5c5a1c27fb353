"""Numbers as people read them."""

from .amounts import parse_quantity as parse_quantity

_PREFIXES = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15, "E": 10**18}
_BINARY = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50}
_TIMES = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}


def _scaled(value: float, units: dict[str, int] | dict[str, float]) -> str:
    fitting = [name for name, size in units.items() if abs(value) >= size * 0.99995]
    unit = fitting[-1] if fitting else next(iter(units))
    number = value / units[unit]
    return f"{number:.0f} {unit}" if abs(number) >= 999.95 else f"{number:.4g} {unit}"


def count(value: float) -> str:
    return _scaled(value, _PREFIXES).strip()


def size(value: float) -> str:
    return _scaled(value, _BINARY)


def duration(seconds: float) -> str:
    return _scaled(seconds, _TIMES) if seconds else "0 s"


def rounded(estimate: float) -> float:
    """To the two digits that an estimate can have."""
    return float(f"{estimate:.2g}")


def rough_duration(seconds: float) -> str:
    return duration(rounded(seconds))


def rough_size(value: float) -> str:
    number, unit = size(value).split()
    return f"{rounded(float(number)):g} {unit}"


def rate(flops_per_second: float) -> str:
    return _scaled(flops_per_second, _PREFIXES) + "FLOP/s"


def share(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}%" if whole else "-"


def shape(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes)) or "scalar"
