import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchprof.results import units
from patchprof.results.amounts import parse_quantity

G = 10**9


@pytest.mark.parametrize(
    "text, unit, amount",
    [
        *[(text, "FLOPs", G // 2) for text in ("0,5G", ",5g", "0,500G", " .5 GFLOPs ", "5e8")],
        *[(text, "FLOPs", 42 * G) for text in ("4.2x10^10", "4,2 * 10**10", "42 gigaflops")],
        *[(text, "MACs", 1_234_567) for text in ("1,234,567", "1.234.567", "1'234'567")],
        *[(text, "MACs", 1_234_567) for text in ("1\u202f234\u00a0567", "1_234_567", "12,34,567")],
        *[(text, "MACs", 1_234_500) for text in ("1,234.5K", "1.234,5 k", "1 234,5 KMac")],
        *[(text, "parameters", 7 * G) for text in ("7B", "7b params", "7 billion", "7bn")],
        ("1.814 G", "MACs", 1_814_000_000),
        ("1,000", "parameters", 1000),
        ("0,01GiB", "bytes", 2**30 // 100),
        ("16Gi", "bytes", 2**34),
        ("16 gb", "bytes", 16 * G),
        ("272B", "bytes", 272),
        ("15T tokens", "tokens", 15_000 * G),
        ("312 TFLOP/s", "FLOP/s", 312_000 * G),
        ("2039GB/s", "bytes a second", 2039 * G),
    ],
)
def test_amounts_as_people_type_them(text, unit, amount):
    assert parse_quantity(text, unit=unit) == amount


@pytest.mark.parametrize(
    "text, unit, cause",
    [
        ("1,500G", "FLOPs", "ambiguous.*1.500G or 1500G"),
        ("1,500e9", "FLOPs", "ambiguous"),
        ("1.500", "FLOPs", "ambiguous"),
        ("4.2", "FLOPs", "prefix missing"),
        ("1.5B", "bytes", "prefix missing"),
        ("1,2,3G", "FLOPs", "groups of three"),
        ("1 5G", "FLOPs", "groups of three"),
        ("2GFLOPs", "MACs", "in FLOPs, but this takes MACs"),
        ("2 GMACs", "FLOPs", "a MAC is two FLOPs"),
        ("2TFLOP/s", "FLOPs", "in FLOP/s"),
        ("7GB", "parameters", "in bytes"),
        ("1Gi", "FLOPs", "in bytes"),
        ("7M params", "bytes", "in parameters"),
        ("400Gb/s", "bytes a second", "bits"),
        *[(text, "FLOPs", "not a quantity") for text in ("", "-1G", "1e", "10\u2079", "9" * 101)],
    ],
)
def test_what_could_be_misread_is_refused(text, unit, cause):
    with pytest.raises(ValueError, match=cause):
        parse_quantity(text, unit=unit)


@given(st.integers(0, 10**20))
def test_a_figure_from_a_report_can_be_pasted(number):
    assert parse_quantity(units.count(number), unit="MACs") == pytest.approx(number, rel=1e-3)
    assert parse_quantity(units.size(number), unit="bytes") == pytest.approx(number, rel=1e-3)
