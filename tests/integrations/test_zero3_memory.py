import pytest
from jobs import DEEP, ROWS, SQUARE_BYTES, zero3_forward
from ranks import on_ranks

pytest.importorskip("deepspeed")


def test_gathered_weights_are_freed_and_are_not_saved_tensors(tmp_path):
    p = on_ranks(zero3_forward, 2, tmp_path)[0]
    shards = DEEP * SQUARE_BYTES // 2
    assert p.memory().trainable == shards
    assert p.memory().saved == DEEP * ROWS * 256 * 4  # each layer's input
    assert shards + SQUARE_BYTES <= p.peak_bytes < shards + 3 * SQUARE_BYTES
