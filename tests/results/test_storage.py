import json
import os
import pickle
from dataclasses import replace

import pytest
import samples
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import patchprof
from patchprof.results import storage

TEXT = (samples.SAVED / "version-1.json").read_text()


@pytest.fixture(scope="module")
def load_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "profile.json"

    def load(data):
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return patchprof.load(path)

    return load


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_each_format_version_opens_whole(version):
    p = patchprof.load(samples.SAVED / f"version-{version}.json")
    tokens, attention = 2 * 8, 2 * 8 * 8 * 2 * 16
    blocks = sum(tokens * 16 * (48 + 2 * hidden) + attention for hidden in (32, 32, 34, 32))
    assert p.macs(phase="forward") == blocks + tokens * 1600
    assert p.params() == sum(weight.numel() for weight in samples.Transformer(odd=2).parameters())
    assert (p.torch_version[:6], p.device) == ("2.14.1", "cpu")
    assert p.calls and p.spans and p.peak_bytes and p.seconds()


def test_a_profile_comes_back_equal(tmp_path):
    big = torch.empty(2**20 + 1, 2**20 + 1, device="meta")
    with patchprof.profile() as huge:
        big @ big
    full = samples.step(samples.Transformer(), memory=True, calls=True, trace=True)
    for p in (huge, full, samples.hostile(), patchprof.merge([full, full])):
        p.save(tmp_path / "new" / "p.json")
        assert patchprof.load(tmp_path / "new" / "p.json") == p == pickle.loads(pickle.dumps(p))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_an_editor_saved_again_loads_the_same(load_bytes, encoding):
    text = json.dumps(json.loads(TEXT), indent="\t", sort_keys=True).replace("\n", "\r\n")
    again = load_bytes(text.encode(encoding))
    assert again == samples.saved()
    assert again.report() == samples.saved().report()


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (TEXT[:5000].encode(), "truncated"),
        (TEXT[:5001].encode("utf-16")[:-1], "truncated"),
        (pickle.dumps({}), "not JSON"),
        (b"<!doctype html>", "not JSON"),
        (b'{"traceEvents": []}', "no profile"),
        (b"[" * 10**6, "nested"),
        (json.loads(TEXT) | {"version": 99}, "newer format version 99"),
        (json.loads(TEXT) | {"timed": "yes"}, "'timed' should be true or false"),
        (json.loads(TEXT) | {"operators": {}}, "operator that is not listed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(load_bytes, data, cause):
    with pytest.raises(ValueError, match=f"profile.json: .*{cause}"):
        load_bytes(data)


def test_a_file_past_the_limits_is_refused(load_bytes, tmp_path):
    with open(tmp_path / "large.json", "wb") as file:
        file.truncate(storage.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 512 MiB"):
        patchprof.load(tmp_path / "large.json")
    document = json.loads(TEXT)
    row = document["modules"][0] | {"work": []}
    document["modules"] = [row | {"name": str(n), "depth": n} for n in range(10_002)]
    with pytest.raises(ValueError, match="limit of 10,000 levels"):
        load_bytes(document)


junk = st.sampled_from([None, True, -5, -1, 0, 7, 1.5, 1e300, 10**50, "", "x", [], [1], {}])


@settings(max_examples=200)
@given(st.data())
def test_a_changed_value_gives_a_clear_error_or_a_usable_profile(load_bytes, data):
    document = value = json.loads(TEXT)
    for _ in range(data.draw(st.integers(1, 6))):
        if value and isinstance(value, dict | list):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            holder, key = value, data.draw(st.sampled_from(keys))
            value = holder[key]
    holder[key] = data.draw(junk)
    try:
        p = load_bytes(document)
    except storage.ProfileFileError as error:
        assert "cannot load" in str(error)
    else:
        assert p.report() and p.html() and str(patchprof.compare(p, p))


@given(st.integers(0, len(TEXT) - 3), st.binary(max_size=4), st.booleans())
def test_damaged_bytes_never_give_another_kind_of_error(load_bytes, at, noise, is_cut):
    data = TEXT.encode()
    try:
        assert load_bytes(data[:at] + (b"" if is_cut else noise + data[at + 1 :])) and not is_cut
    except storage.ProfileFileError as error:
        assert not is_cut or "truncated" in str(error) or not at


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    p, path = samples.saved(), tmp_path / "p.json"
    p.save(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space.*p.json"):
        replace(p, notes=("new",)).save(path)
    assert (patchprof.load(path), os.listdir(tmp_path)) == (p, ["p.json"])


def test_an_unknown_suffix_names_the_known_ones(tmp_path):
    with pytest.raises(ValueError, match="'.jsn'; choose from '.json'"):
        samples.saved().save(tmp_path / "p.jsn")
