"""Block pointers against a loop in NumPy."""

import itertools
import math

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops import block_ptr
from tests.support import BF16, F32, assert_same_bits, kernels_in, normal, run_with

ALL = ["block_load", "block_store", "block_add"]


def by_loop(array, block_shape, offsets, blocks, fill, shape, strides):
    """What load, store and add give. It works on the places of the elements, through the view."""
    places = np.lib.stride_tricks.as_strided(np.arange(array.size), shape, [8 * s for s in strides])
    wide = np.float64 if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype
    loaded, stored, added = (
        np.full(blocks.shape, fill, array.dtype),
        array.ravel().copy(),
        array.ravel().astype(wide),
    )
    for window in np.ndindex(offsets.shape[:-1]):
        starts = offsets[window].tolist()
        seen = [
            slice(min(max(o, 0), n), min(max(o + b, 0), n))
            for o, b, n in zip(starts, block_shape, shape, strict=True)
        ]
        if all(s.start < s.stop for s in seen):
            own = (
                *window,
                *(slice(s.start - o, s.stop - o) for s, o in zip(seen, starts, strict=True)),
            )
            at = places[tuple(seen)]
            loaded[own], stored[at] = array.ravel()[at], blocks[own]
            np.add.at(added, at, blocks[own].astype(wide))
    return loaded, stored.reshape(array.shape), added.astype(array.dtype).reshape(array.shape)


def check(array_shape, block_shape, offsets, dtype=F32, fill=0, stores=True, **view):
    """Small integers sum exactly in any order."""
    rng, offsets = np.random.default_rng(0), np.asarray(offsets)
    array, blocks = (
        rng.integers(0, 4, s).astype(dtype)
        for s in (array_shape, (*offsets.shape[:-1], *block_shape))
    )
    shape = view.get("shape", array_shape)
    strides = view.get("strides", [math.prod(shape[i + 1 :]) for i in range(len(shape))])
    expected = by_loop(array, block_shape, offsets, blocks, fill, shape, strides)

    def call(module, array, offsets, blocks):
        ptr = module.block_ptr(array, block_shape, offsets, **view)
        return ptr.load(fill), ptr.store(blocks).array if stores else None, ptr.add(blocks).array

    compiled = (
        jax.jit(lambda *a: [call(m, *a) for m in (jax_ops, jax_ops.reference)])
        .lower(array, offsets, blocks)
        .compile()
    )
    assert len(kernels_in(compiled)) >= 2 + stores or not block_shape  # A scalar needs none.
    for found in compiled(array, offsets, blocks):
        assert_same_bits(found, (expected[0], expected[1] if stores else None, expected[2]))


def scattered(count, shape, block_shape):
    return np.random.default_rng(1).integers(
        -np.array(block_shape) - 1, np.array(shape) + 2, (count, len(shape)), np.int32
    )


@pytest.mark.parametrize("dtype", ["bool", "int16", "int32", "float16", "bfloat16", "float32"])
def test_tritons_copy(dtype):
    fills = [0] if jnp.dtype(dtype).kind in "bi" else [0, np.nan]
    for n, fill in itertools.product([64, 128, 256, 512, 1024], fills):
        starts = np.add.outer([0, n, -n], np.arange(0, n, 64))[..., None]
        check((n // 2,), (64,), starts, jnp.dtype(dtype), fill)


def test_tritons_block_at_a_corner():
    check((3, 4, 5), (2, 4, 4), [2, 0, 3])


def test_a_tiled_product_by_advancing():
    a, b = (normal(np.random.default_rng(0), shape, np.float64) for shape in [(20, 50), (50, 27)])

    def tile(corner):
        def step(_, state):
            left, right, total = state
            return left.advance((0, 16)), right.advance((16, 0)), total + left.load() @ right.load()

        start = (
            block_ptr(a, (8, 16), (corner[0], 0)),
            block_ptr(b, (16, 8), (0, corner[1])),
            jnp.zeros((8, 8)),
        )
        return jax.lax.fori_loop(0, 4, step, start)[2]

    def product(corners):
        return block_ptr(jnp.zeros((20, 27)), (8, 8), corners).store(jax.vmap(tile)(corners)).array

    corners = np.array([*itertools.product(range(0, 20, 8), range(0, 27, 8))])
    np.testing.assert_allclose(run_with(ALL[:2], product, corners), a @ b, 1e-11)


@pytest.mark.parametrize(
    ("shape", "block_shape", "count"),
    [
        ((150, 200), (20, 24), 300),
        ((40, 30, 35), (8, 5, 16), 200),
        ((30_000,), (700,), 90),
        ((900, 700), (3, 2), 40),
        ((3000, 300), (9, 300), 3),
        ((50, 60, 3), (7, 7, 3), 1),
        ((70, 90), (1, 1), 3000),
        ((3,) * 8, (2,) * 8, 50),
    ],
    ids=str,
)
def test_many_windows(shape, block_shape, count):
    check(
        shape, block_shape, scattered(count, shape, block_shape) // (1 + (len(shape) > 3)), fill=-1
    )


@pytest.mark.parametrize(
    "dtype", ["uint8", "int64", "float64", "complex64", "complex128", "float8_e4m3fn", "int4"]
)
def test_any_dtype(dtype):
    check((30, 41), (4, 16), scattered(12, (30, 41), (4, 16)), jnp.dtype(dtype), fill=1)


@pytest.mark.parametrize("shape", [(40, 40), (4000, 600)], ids=str)
def test_all_windows_on_one_spot(shape):
    """Their sum is far past what bfloat16 could count to."""
    check(shape, (3, 5), np.full((2, 350, 2), 30) + np.arange(350)[:, None] % 2, BF16)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64, np.int8])
def test_offsets_at_the_limits_are_outside(dtype):
    limits = np.iinfo(dtype)
    values = [limits.max, limits.max - 3, limits.min, limits.min + 3, limits.max // 2 + 1, 1]
    check((9, 9), (5, 5), np.array([*itertools.product(values, values)], dtype))


@pytest.mark.parametrize(
    ("shape", "strides", "stores"),
    [
        ((6, 20), (1, 6), True),
        ((5, 7), (23, 3), True),
        ((3, 2), (2, 3), True),
        ((25, 16), (4, 1), False),
        ((9, 9), (2, 6), False),
        ((4, 9), (0, 1), False),
    ],
    ids=str,
)
def test_views(shape, strides, stores):
    check(
        (10, 12), (3, 4), scattered(50, shape, (3, 4)), stores=stores, shape=shape, strides=strides
    )


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.lists(
        st.tuples(st.sampled_from([1, 2, 7, 33, 70]), st.sampled_from([1, 2, 3, 8, 12])), max_size=3
    ),
    st.sampled_from([1, 5, 70]),
)
def test_random_problems(axes, count):
    shape, block_shape = (tuple(axis[i] for axis in axes) for i in range(2))
    check(
        shape,
        block_shape,
        scattered(count, shape, block_shape) if axes else np.zeros((count, 0), np.int32),
        fill=7,
    )


@pytest.mark.large
def test_a_million_small_windows():
    offsets = scattered(2**20, (2000, 2000), (1, 1))
    offsets[::2] = 5
    found = run_with(
        ALL[2:], lambda o: block_ptr(jnp.zeros((2000, 2000), F32), (1, 1), o).add(1).array, offsets
    )
    np.testing.assert_array_equal(found, np.histogram2d(*offsets.T, np.arange(2001) - 0.5)[0])


@pytest.mark.large
def test_more_than_two_billion_elements():
    def call(start):
        ptr = block_ptr(jnp.zeros((2**16 + 1, 2**15), jnp.uint8), (2, 3), start)
        return ptr.store(2).add(3).advance(-1).load()

    assert run_with(ALL, call, np.int32([2**16, 2**15 - 2])).tolist() == [[0, 0, 0], [0, 5, 5]]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_overlapping_loads_from_an_array_larger_than_the_cache(dtype):
    """A GPU takes these in the order of the array."""
    shape, block_shape = (2100, 2051), (60, 68)
    array, offsets = (
        np.arange(math.prod(shape), dtype=np.int32),
        scattered(2300, shape, block_shape),
    )
    load = jax.jit(lambda a, at: jax_ops.block_ptr(a, block_shape, at).load(-1))
    compiled = load.lower(array.reshape(shape), offsets.astype(dtype)).compile()
    assert kernels_in(compiled) == ["block_load"]
    padded = np.pad(array.reshape(shape), 70, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, block_shape)
    expected = windows[offsets[:, 0] + 70, offsets[:, 1] + 70]
    assert_same_bits(compiled(array.reshape(shape), offsets.astype(dtype)), expected)


def test_windows_of_a_million_elements():
    check((1100, 1000), (1024, 1024), [[-3, 5], [90, -40]], "int8")
