"""Every entry of the table of scalar operations, in a kernel and in chunks."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from scipy import special

import jax_ops
from jax_ops._src.pairs import scalars
from tests.pairwise.judge import check
from tests.support import (
    BF16,
    F32,
    F64,
    HAS_GPU_KERNELS,
    TOLERANCE,
    compile_with,
    kernels_in,
    normal,
    run_with,
    wide,
)


def _named(*names):
    return {name: (getattr(jnp, name), getattr(np, name)) for name in names}


# Each has JAX's function and an independent one, and each group its range of arguments.
UNARY = {
    (-30, 30): _named("exp", "exp2", "expm1", "tanh", "sinh", "cosh", "arctan", "arcsinh"),
    (-100, 100): _named("sin", "cos", "tan", "cbrt", "abs", "negative", "square", "reciprocal"),
    (-9, 9): _named("floor", "ceil", "rint", "sign", "trunc")
    | {"round": (lax.round, lambda x: np.trunc(x + np.sign(x) / 2))},
    (-5, 5): {
        "logistic": (jax.nn.sigmoid, special.expit),
        "erf": (lax.erf, special.erf),
        "erfc": (lax.erfc, special.erfc),
        "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
        "silu": (jax.nn.silu, lambda x: x * special.expit(x)),
        "elu": (jax.nn.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
        "relu6": (jax.nn.relu6, lambda x: np.clip(x, 0, 6)),
        "gelu": (lambda x: jax.nn.gelu(x, False), lambda x: x * special.ndtr(x)),
    },
    (0.01, 50): _named("sqrt", "log", "log1p", "log2")
    | {"rsqrt": (lax.rsqrt, lambda x: x**-0.5)}
    | {f"power {p}": (lambda x, p=p: x**p,) * 2 for p in (-3, 2.0, 1.5, -2.5, 0.3)},
    (-0.99, 0.99): _named("arcsin", "arccos", "arctanh"),
    (1.1, 20): _named("arccosh"),
    (3, 20): {"lgamma": (lax.lgamma, special.gammaln)},
}
BINARY = _named("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "arctan2")
BINARY |= _named("fmod", "logaddexp", "hypot")
COMPARISONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


def _each_row(function, x, y, kernels):
    """`function(x[i], y[i])`, from arguments that depend on the pair."""

    def call(x, y):
        def of_pair(row, keeps):
            return function(*(jnp.where(keeps, each, jnp.zeros_like(each)) for each in row))

        return jax_ops.pairwise(of_pair, (x, y), np.ones(1, bool)).reduce("sum", 1)

    return call if kernels is None else run_with(kernels, call, x, y)


def _check_with_tangents(functions, x, y, kernels):
    def stacked(x, y):
        return jnp.stack([function(x, y) for function, _ in functions.values()])

    def both(x, y):
        return jax.jvp(
            _each_row(stacked, x, y, None), (x, y), (jnp.ones_like(x), jnp.ones_like(y) / 2)
        )

    compiled = compile_with(kernels, both, x, y)
    # The derivative of lgamma is not in the table, and that of a staircase is 0.
    count = 1 if functions.keys() & {"lgamma", "floor"} else 2
    assert len(kernels_in(compiled)) == len(kernels) * count
    values, tangents = compiled(x, y)
    a, b, step = wide(x), wide(y), 1e-6
    for place, (name, (_, exact)) in enumerate(functions.items()):
        slope = (exact(a + step, b + step / 2) - exact(a - step, b - step / 2)) / (2 * step)
        # A relative error in the argument is allowed for too.
        size = abs(exact(a, b)) + abs(a * slope)
        assert (abs(wide(values[:, place]) - exact(a, b)) <= TOLERANCE[x.dtype] * size).all(), name
        np.testing.assert_allclose(tangents[:, place], slope, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("domain", UNARY)
def test_functions_of_one_float(domain, dtype, kernels):
    x = np.random.default_rng(0).uniform(*domain, 200).astype(dtype)
    functions = {
        name: [lambda x, _, own=own: own(x) for own in both] for name, both in UNARY[domain].items()
    }
    _check_with_tangents(functions, x, x, kernels)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_functions_of_two_floats(dtype, kernels):
    _check_with_tangents(
        BINARY, *np.random.default_rng(0).uniform(0.1, 4, (2, 200)).astype(dtype), kernels
    )


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("domain", UNARY)
def test_special_values(domain, dtype, every_path):
    x = np.array(
        [0, 1, -1, 2.5, -0.5, 1e-20, -1e-20, 200, -200, 1e30, np.inf, -np.inf, np.nan], dtype
    )
    functions = {
        n: f for n, (f, _) in UNARY[domain].items() if n not in ("power 1.5", "power -2.5")
    }

    def stacked(x, _):
        return jnp.stack([function(x) for function in functions.values()])

    found = _each_row(stacked, x, x, ["pairs"])
    with np.errstate(over="ignore"):
        exact = np.asarray(jax.vmap(stacked)(wide(x), x)).astype(dtype)
    if dtype == F32 and "square" in functions:
        exact[9, [*functions].index("square")] = np.inf
    np.testing.assert_allclose(found, exact, rtol=30 * TOLERANCE[dtype], atol=1e-37)


def test_comparisons_and_booleans(kernels):
    x, y = (a.ravel() for a in np.meshgrid(*[np.float32([-np.inf, -1, 0, 2, np.nan])] * 2))

    def results(xp, x, y):
        a, b = x > 0, y >= 0
        found = [compare(*own) for compare in COMPARISONS for own in ((x, y), (a, b))]
        found += [
            a & b,
            a | b,
            a ^ b,
            ~a,
            xp.isfinite(x),
            xp.isnan(xp.maximum(x, y)),
            x.astype(bool),
        ]
        return xp.stack(found, -1).astype(F32)

    np.testing.assert_array_equal(
        _each_row(lambda x, y: results(jnp, x, y), x, y, kernels), results(np, x, y)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("result", [F32, F64])
def test_integers(dtype, result):
    limits = np.iinfo(dtype)
    edges = [0, 1, 2, 3, 7, 31, 100, limits.max // 3, limits.max - 1, limits.max]
    edges += [-1, -7, limits.min] if limits.min else [limits.max // 2 + 1]
    x, y = (a.ravel() for a in np.meshgrid(*[np.array(edges, dtype)] * 2))
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, jnp.mod]
    binary += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left]
    binary += [lax.shift_right_logical, lax.shift_right_arithmetic]

    def results(x, y):
        found = [f(x, y) for f in binary] + [-x, ~x, abs(x), jnp.sign(x), x**3]
        found += [x.astype("int8").astype(dtype), jnp.select([x < y, x == y], [x, y], x + y)]
        found = jnp.stack(found)
        # The low bits, which a float would round away, apart from the whole.
        return jnp.concatenate([found.astype(result), (found & 127).astype(result)])

    np.testing.assert_allclose(
        _each_row(results, x, y, ["pairs"]), jax.vmap(results)(x, y), rtol=2e-7
    )


def test_floats_become_integers_as_in_xla(kernels):
    x = np.float32([0, 0.9, -0.9, 7.5, -300.2, 300.2, 3e9, -3e9, np.inf, np.nan])

    def results(x, _):
        return jnp.stack([x.astype(own).astype(F32) for own in ("int8", "uint8", "int32")])

    np.testing.assert_array_equal(_each_row(results, x, x, kernels), jax.vmap(results)(x, x))


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_bits_of_floats(dtype):
    x, y = (a.ravel() for a in np.meshgrid(*[np.array([-np.inf, -0.0, 0, 2.5], dtype)] * 2))

    def results(x, y):
        flipped = (x.view(f"i{dtype.itemsize}") ^ 1 << 20).view(dtype)
        return jnp.stack(
            [jnp.copysign(y + 1, x), jnp.where(jnp.isfinite(x) & (x != 0), flipped, 0)]
        )

    np.testing.assert_array_equal(_each_row(results, x, y, ["pairs"]), jax.vmap(results)(x, y))


def test_the_tanh_of_a_rounded_product():
    x = np.pad(np.geomspace(1e-6, 20, 4000)[:, None] * [[1, 0]], [(0, 0), (0, 22)]).astype(BF16)
    x[::2] *= -1

    def each_tanh(x, y):
        return jax_ops.pairwise(lambda x, y: jnp.tanh(x @ y), x, y).reduce("sum", 1)

    found = run_with(["pairs"], each_tanh, x, np.ones((1, 24), BF16))
    np.testing.assert_allclose(found, np.tanh(wide(x[:, 0])), rtol=2e-5)


def test_the_tests_cover_the_table(monkeypatch):
    made, make = set(), scalars.Scalars._make
    monkeypatch.setattr(
        scalars.Scalars,
        "_make",
        lambda self, name, *rest: (made.add(name), make(self, name, *rest))[1],
    )
    x = np.ones(1, F32)
    for group in (*UNARY.values(), BINARY):

        def stacked(x, y, group=group):
            return jnp.stack([f(x, y) if group is BINARY else f(x) for f, _ in group.values()])

        jax.jit(_each_row(stacked, x, x, None)).lower(x, x)
    test_integers("int32", F32)
    test_the_bits_of_floats(F32)
    test_comparisons_and_booleans(["pairs"])
    test_floats_become_integers_as_in_xla(["pairs"])
    test_the_tanh_of_a_rounded_product()
    # The CPU has one of the two exponentials, and rounds no product.
    left = {"floats::exp"} if HAS_GPU_KERNELS else {"floats::exp2", "floats::rough_tanh"}
    assert {name for name in scalars.OPCODES if "::" in name} - made <= left


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: jnp.cross(x[:3], y[1:]) @ x[1:],
        lambda x, y: jnp.trace(jnp.outer(x, y) @ jnp.outer(x - y, y).T * np.float32(0.1)),
        lambda x, y: jnp.cumsum((x * y)[::-1])[1] + jnp.cumprod(x + y)[-2],
        lambda x, y: jnp.max(jnp.abs(x - y)) * jnp.prod(jnp.pad(x + y, 1, constant_values=2)[::2]),
        lambda x, y: jax.nn.softmax(jnp.concatenate([x * y, jnp.tile(x - y, 2)]))[5],
        lambda x, y: jnp.einsum("ab,ab->", (x - y).reshape(2, 2), jnp.roll(x + y, 1).reshape(2, 2)),
        lambda x, y: jnp.where(jnp.any(x > y + 1), sum(jnp.split(x * y, 2))[0], jnp.mean(x - y)),
        lambda x, y: jnp.sum(jnp.square(x - y - 2 * jnp.round((x - y) / 2))),
    ],
)
def test_short_vectors(fn):
    rng = np.random.default_rng(0)

    def call(pairwise, x, y):
        return pairwise(fn, x, y).reduce("sum", 1)

    with jax.default_matmul_precision("highest"):
        check(call, normal(rng, (20, 4)), normal(rng, (30, 4)))


_STEPS = [
    *(operator.add, operator.sub, operator.mul, jnp.maximum, jnp.logaddexp),
    lambda a, b: a / (1 + b * b),
    lambda a, b: jnp.where(a < b, -a, 3 * b),
    lambda a, b: 0.3 * a - 0.3 * b,
    lambda a, b: -2 * a * b + a,
    lambda a, b: jnp.sin(a) * jnp.exp(-(b**2) / 7),
    lambda a, b: jnp.sqrt(1 + a * a) + jnp.tanh(b + b),
]


@settings(max_examples=12)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(_STEPS), *[st.integers(0, 20)] * 2), min_size=2, max_size=7
    ),
    width=st.sampled_from([2, 18]),
    op=st.sampled_from(["sum", "logsumexp"]),
    axis=st.sampled_from([0, 1]),
)
def test_random_formulas(steps, width, op, axis):
    rng = np.random.default_rng(0)

    def call(pairwise, x, y, constant):
        def fn(x, y):
            made = [x[0], y[1], constant, x @ y, jnp.sum((x - y) ** 2)]
            for step, a, b in steps:
                made.append(step(made[-1 - a % len(made)], made[b % len(made)]))
            return made[-1] + sum(made[:5])

        return pairwise(fn, x, y, precision="highest").reduce(op, axis)

    x, y = (normal(rng, (count, width)) / np.float32(2 * width) ** 0.5 for count in (30, 45))
    check(call, x, y, np.float32(0.7))
