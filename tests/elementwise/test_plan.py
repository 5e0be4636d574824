"""The plan on its own, as Hopper would get it."""

import math

import _jax_ops
import numpy as np
import pytest

pytestmark = pytest.mark.host


def plan(spec, element_bytes=2, **extents):
    words, result = spec.split("->")
    words = [result, *words.split(",")]
    places = " ".join("".join(chr(48 + result.index(mode)) for mode in word) for word in words)
    return _jax_ops.describe_elementwise(
        [[extents[m] for m in word] for word in words], places, element_bytes
    )


def test_unit_modes_go_and_neighbours_merge():
    assert plan("nchw->nhwc", n=1, c=3, h=5, w=7)["extents"] == [3, 35]
    assert plan("abc,abc->abc", a=2, b=3, c=5)["extents"] == [30]
    assert plan("abc,c->abc", a=2, b=3, c=5)["extents"] == [5, 6]
    assert plan("abc,bac->abc", a=2, b=3, c=5)["extents"] == [5, 3, 2]


@pytest.mark.parametrize("element_bytes", [2, 4, 8])
def test_a_transpose_has_long_runs_and_no_conflicts(element_bytes):
    found = plan("ab->ba", element_bytes, a=8192, b=16384)
    assert min(found["run_bytes"]) >= 128
    assert found["bank_conflicts"] == 1


def test_three_channels_make_long_runs_too():
    assert min(plan("nchw->nhwc", n=512, c=3, h=256, w=256)["run_bytes"]) >= 1024


def test_random_permutations_waste_little():
    rng = np.random.default_rng(0)
    for rank in [*range(2, 9), 16, 24]:
        modes = "abcdefghijklmnopqrstuvwx"[:rank]
        extents = np.maximum(rng.uniform(0.7, 1.4, rank) * 2 ** (26 / rank), 2).astype(int).tolist()
        found = plan(
            f"{''.join(rng.permutation([*modes]))}->{modes}",
            4,
            **dict(zip(modes, extents, strict=True)),
        )
        assert found["tiles"] * found["workers"] * found["steps"] < 1.15 * math.prod(extents)
        assert min(found["run_bytes"]) >= 64
        assert found["bank_conflicts"] <= 2


def test_a_tile_that_conflicts_gives_way():
    assert plan("abcd->badc", 4, a=27, b=1323, c=229, d=16)["bank_conflicts"] <= 2
