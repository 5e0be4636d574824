"""The elementwise kernels against NumPy."""

import itertools
import math
import string

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.elementwise.judge import COMBINE, UNARY, arranged, check, operands_for
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    TOLERANCE,
    assert_near,
    assert_same_bits,
    normal,
    run_with,
    wide,
)

HIPTENSOR = [
    (5, 2), (3, 4), (15, 12), (23, 11), (64, 128), (512, 256), (5, 2, 3), (15, 12, 23),
    (32, 64, 32), (5, 2, 1, 1), (15, 12, 23, 11), (32, 16, 32, 8), (5, 2, 3, 4, 5),
    (15, 12, 23, 11, 2), (32, 2, 16, 32, 8), (5, 2, 3, 4, 1, 2), (15, 12, 23, 11, 1, 2),
]  # fmt: skip


def noise(shape, dtype):
    """Any bits at all."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)


def check_moves(x, orders):
    found = run_with(["elementwise"], lambda x: [jax_ops.permute(x, order) for order in orders], x)
    assert_same_bits(found, [x.transpose(order) for order in orders])


@pytest.mark.parametrize("number", range(len(HIPTENSOR)), ids=lambda n: str(HIPTENSOR[n]))
def test_hiptensor(number):
    shape, dtype = HIPTENSOR[number], FLOATS[number % 4]
    orders = list(itertools.permutations(range(len(shape))))
    orders = orders[:: -(-len(orders) // 24)]
    x = normal(np.random.default_rng(0), shape, dtype)
    found = run_with(
        ["elementwise"], lambda x: [jax_ops.permute(x, order, scale=2.3) for order in orders], x
    )
    for order, y in zip(orders, found, strict=True):
        assert_near(
            y,
            2.3 * wide(x).transpose(order),
            TOLERANCE[dtype],
            axis=(),
            scale=np.abs(wide(y)) + 1e-4,
        )
    modes = string.ascii_lowercase[: len(shape)]
    spec = f"{modes[::-1]},{modes[1:]}{modes[0]},{modes}->{modes}"
    check(spec, operands_for(spec, dict(zip(modes, shape, strict=True)), [dtype] * 3))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "uint64", "complex128"])
def test_each_path(every_path, dtype):
    check_moves(noise((67, 3, 131), dtype), [(2, 1, 0), (0, 2, 1), (1, 0, 2), (0, 1, 2)])


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e5m2", "complex64", "bool", "int4", "float4_e2m1fn"]
)
def test_any_dtype_moves_bit_for_bit(dtype):
    dtype = jnp.dtype(dtype)
    bits = 1 if dtype == bool else jax.dtypes.itemsize_bits(dtype)  # noqa: E721
    x = noise((9, 35), dtype) if bits >= 8 else (noise((9, 35), "uint8") % 2**bits).view(dtype)
    check_moves(x, [(1, 0)])


@pytest.mark.parametrize("rank", [12, 20])
def test_high_ranks(rank):
    rng = np.random.default_rng(rank)
    check_moves(
        noise((2,) * (rank - 3) + (1, 1, 3), "float16"), [rng.permutation(rank) for _ in range(2)]
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_function_to_a_few_units_in_the_last_place(dtype):
    edges = [0, 1, 0.5, 1e-3, 1e-30, 1 + 2**-7, 1 - 2**-7, 20, 80, 88.5, 100, 1e4, np.inf, np.nan]
    x = np.concatenate([edges, np.logspace(-3, 1.5, 986)])
    x = np.stack([x, -x]).astype(dtype)
    found = run_with(
        ["elementwise"],
        lambda x: {f: jax_ops.permute(x, None, unary=f, scale=-1) for f in UNARY},
        x,
    )
    limits = jnp.finfo(dtype)
    for name, y in found.items():
        with np.errstate(all="ignore"):
            exact = wide((-UNARY[name](wide(x.T))).astype(dtype))
            # The cubic's own rounding is magnified in the tail.
            units = 5 + (name == "gelu") * np.nan_to_num(np.abs(wide(x.T)).clip(max=30) ** 3 / 3)
            is_close = np.abs(wide(y) - exact) <= units * float(limits.eps) * np.abs(
                exact
            ) + 128 * float(limits.tiny)
        passed = np.where(
            np.isfinite(exact), is_close, (wide(y) == exact) | (np.isnan(wide(y)) & np.isnan(exact))
        )
        assert passed.all(), (name, x.T[~passed][:5], np.asarray(y)[~passed][:5])


@pytest.mark.parametrize("first", COMBINE)
def test_every_way_to_combine(every_path, first):
    spec, second = "cba,ac,bac->abc", [*COMBINE][[*COMBINE].index(first) - 1]
    operands = operands_for(spec, {"a": 9, "b": 14, "c": 37}, [F16, F32, BF16])
    assert (
        check(spec, operands, unary=("tanh", "square", "relu"), combine=(first, second)).dtype
        == F32
    )
    nan, one = np.float32([np.nan, 1]), np.float32([1, np.nan])
    assert np.isnan(jax_ops.elementwise("a,a->a", nan, one, combine=first)).all()


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(dtype):
    spec = "ab,ba,b->ab"
    a, b, c = operands_for(spec, {"a": 19, "b": 33}, [F32] * 3)
    operands = [(a + 1j * b.T).astype(dtype), (b - 1j * a.T).astype(dtype), c]
    options = {
        "scales": (1j, 0.5 - 2j, 2),
        "unary": ("conj", "neg", "identity"),
        "combine": ("mul", "add"),
    }
    found = run_with(
        ["elementwise"], lambda *xs: jax_ops.elementwise(spec, *xs, **options), *operands
    )
    a, b, c = (x.astype(complex) for x in arranged(spec, operands))
    assert found.dtype == dtype
    np.testing.assert_allclose(
        found, 1j * a.conj() * (0.5 - 2j) * -b + 2 * c, atol=100 * np.finfo(dtype).eps
    )


def test_an_image_of_bytes():
    image = noise((2, 31, 17, 3), "uint8")
    assert check("nhwc->nchw", [image], scales=(1 / 255,), dtype=BF16).dtype == BF16


@pytest.mark.parametrize("unary", ["identity", "log"])
def test_a_scale_of_zero_hides_nan(unary):
    x, nan = np.ones((3, 4), F32), np.full((4, 3), np.nan, F32)
    found = run_with(
        ["elementwise"],
        lambda s: jax_ops.elementwise(
            "ab,ba->ab", x, nan, scales=(2, s), unary=("identity", unary)
        ),
        0.0,
    )
    np.testing.assert_array_equal(found, 2 * x)


@st.composite
def problems(draw):
    extents = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 17, 32, 45, 131, 257]), max_size=7))
    while math.prod(extents) > 150_000:
        extents.pop()
    modes = string.ascii_letters[: len(extents)]
    words = [draw(st.permutations(modes)) for _ in range(draw(st.integers(1, 3)))]
    words[1:] = [[mode for mode in word if draw(st.integers(0, 4))] for word in words[1:]]
    spec = ",".join(map("".join, words)) + "->" + modes
    dtypes = draw(st.lists(st.sampled_from(FLOATS), min_size=3, max_size=3))
    dtypes = dtypes[:1] * 3 if draw(st.booleans()) else dtypes
    return spec, operands_for(spec, dict(zip(modes, extents, strict=True)), dtypes[: len(words)])


@hypothesis.settings(max_examples=60)
@hypothesis.given(problems())
def test_random_problems(problem):
    check(*problem)


@pytest.mark.large
def test_more_than_two_billion_elements():
    rows, columns = 46_349, 46_351

    def wrong(row, column):
        def pattern(a, b):
            return a[:, None] + b[None]

        return (jax_ops.permute(pattern(row, column), None) != pattern(column, row)).any()

    assert not run_with(
        ["elementwise"], wrong, noise((rows,), "uint8"), noise((columns,), "uint8")[::-1]
    )


@pytest.mark.large
@pytest.mark.parametrize("dtype", [F16, F64], ids=str)
def test_many_tiles_to_a_block(dtype):
    spec = "cba,acb,bac->abc"
    check(spec, operands_for(spec, {"a": 201, "b": 250, "c": 300}, [dtype] * 3))
    check_moves(noise((4099, 6001), dtype), [(1, 0)])


def test_three_layouts_whose_tiles_do_not_fill_their_bands():
    spec = "cba,acb,bac->abc"
    check(spec, operands_for(spec, {"a": 75, "b": 83, "c": 101}, [F16] * 3))


def test_long_runs_that_are_cut_against_bank_conflicts():
    check_moves(noise((9, 130, 229, 16), "float32"), [(1, 0, 3, 2)])


@pytest.mark.parametrize("length", [1, 63, 64, 65, 129, 40_003])
def test_runs_that_end_within_a_batch(every_path, length):
    check("a,a->a", operands_for("a,a->a", {"a": length}, [F32, BF16]))
    check("ab->ba", operands_for("ab->ba", {"a": 3, "b": length}, [F32]))
