"""DeepSpeed's ``*_to_string`` helpers, with the same output."""

DEFAULT_PRECISION = 2
_MAGNITUDES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1, "m": 1e-3, "u": 1e-6}


def number_to_string(
    num: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    if units is None:
        fitting = (unit for unit, size in _MAGNITUDES.items() if abs(num) >= size)
        units = next(fitting, "u") if num else ""
    return f"{round(num / _MAGNITUDES.get(units, 1), precision):g} {units}"


def macs_to_string(
    macs: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    return number_to_string(macs, units, precision) + "MACs"


def flops_to_string(
    flops: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    return number_to_string(flops, units, precision) + "FLOPS"


def bytes_to_string(b: float, units: str | None = None, precision: int = DEFAULT_PRECISION) -> str:
    return number_to_string(b, units, precision) + "B"


def duration_to_string(
    duration: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    return number_to_string(duration, units, precision) + "s"


def params_to_string(
    params_num: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    """Parameters come in billions, not gigas."""
    text = number_to_string(params_num, "G" if units == "B" else units, precision)
    return text.replace("G", "B").strip()
