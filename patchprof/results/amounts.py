"""Amounts as people type them. One that could be read in two ways is refused."""

import re
from fractions import Fraction

_LONGEST = 100  # characters
_UNITS = {
    "FLOPs": "(?:flops?)",
    "MACs": "(?:macs?|madds?|mult-adds?)",
    "parameters": "(?:params?|parameters?)",
    "tokens": "(?:tokens?)",
    "bytes": "(?:b|bytes?)",
    "FLOP/s": "(?:flops?(?:/s|/sec)?)",
    "bytes a second": "(?:b|bytes?)(?:/s|/sec|ps)?",
}
_POWERS_OF_1000 = {
    word: power
    for power, words in enumerate(
        ("k kilo thousand", "m mega million", "g giga billion bn b", "t tera trillion")
        + ("p peta", "e exa"),
        start=1,
    )
    for word in words.split()
}
_AMOUNT = re.compile(
    r"(?P<digits>[.,]?\d(?:[\d.,_'\u2019 ]*\d)?\.?)"
    r"(?:(?:e| ?[x*\u00d7] ?10(?:\^|\*\*))(?P<exponent>[+-]?\d{1,2}))? ?"
    rf"(?:(?P<binary>[kmgtpe])i|(?P<prefix>{'|'.join(_POWERS_OF_1000)}))?? ?"
    rf"(?P<unit>{'|'.join(_UNITS.values())})?",
    re.IGNORECASE,
)
# Groups of three digits, or India's groups of two before the last; then a different decimal mark
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[.,_'\u2019 ])(?:\d{2,3}(?P=mark))*\d{3})"
    r"(?:(?!(?P=mark))[.,](?P<part>\d*))?"
)


def parse_quantity(text: str, *, bare_b: int = 1, unit: str | None = None) -> int:
    """Read ``4.2G``, ``0,5 GFLOPs``, ``1e9`` or ``16GiB``.

    `unit` names what is being counted, and any other unit is then refused. Without it, `bare_b` is
    what ``7B`` means: bytes, or billions.
    """
    match = _AMOUNT.fullmatch(" ".join(text.split())) if len(text) <= _LONGEST else None
    if not match or (match["prefix"], match["unit"]) == ("e", None):  # an exponent was cut off
        raise ValueError(f"{text[:_LONGEST]!r} is not a quantity; write it like 4.2G, 1e9 or 16GiB")
    prefix, given = (match["binary"] or match["prefix"] or "").lower(), match["unit"] or ""
    scale = Fraction(10) ** int(match["exponent"] or 0)
    if not prefix and given.lower() == "b":
        given = ""
        scale *= bare_b if unit is None else 1 if unit.startswith("bytes") else 10**9
    elif prefix:
        scale *= (1024 if match["binary"] else 1000) ** _POWERS_OF_1000[prefix]
    if unit is not None:
        _check_unit(text, given or "B" * bool(match["binary"]), unit)
    if scale == 1 and re.fullmatch(r"[1-9]\d{0,2},\d{3}", match["digits"]):
        return int(match["digits"].replace(",", ""))  # a count has no fraction
    if scale == 1 and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match["digits"]):
        raise _ambiguous(text, ".")
    amount = parse_number(match["digits"], text) * scale
    if scale == 1 and amount.denominator > 1:
        raise ValueError(f"{text!r} is not a whole number; is a prefix missing, as in 4.2G?")
    return int(amount)


def parse_number(digits: str, text: str) -> Fraction:
    """The value of `digits`, with any marks between thousands. Errors quote all of `text`."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise _ambiguous(text, ",")
    if re.fullmatch(r"\d+(_\d+)*[.,]?\d*|[.,]\d+", digits):
        return Fraction(digits.replace("_", "").replace(",", "."))
    if grouped := _GROUPED.fullmatch(digits):
        return Fraction(f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['part'] or 0}")
    raise ValueError(f"the digits of {text!r} are not in groups of three; write them like 1234.5")


def _ambiguous(text: str, mark: str) -> ValueError:
    as_decimal = f"{text.replace(mark, '.')} or " if mark == "," else "a prefix as in 1.5K, or "
    return ValueError(
        f"{text!r} is ambiguous, since {mark!r} may mark decimals or thousands;"
        f" write {as_decimal}{text.replace(mark, '')}"
    )


def _check_unit(text: str, given: str, wanted: str) -> None:
    if wanted == "bytes a second" and re.search(r"[KMGT]b(/s|ps)", text):
        raise ValueError(f"{text!r} is in bits per second; give bytes per second, as in 2039GB/s")
    if given and not re.fullmatch(_UNITS[wanted], given, re.IGNORECASE):
        found = next(name for name, form in _UNITS.items() if re.fullmatch(form, given, re.I))
        hint = "; a MAC is two FLOPs" if {found, wanted} == {"FLOPs", "MACs"} else ""
        raise ValueError(f"{text!r} is in {found}, but this takes {wanted}{hint}")
