"""Specs, dtypes, derivatives and sharding of the elementwise operations."""

import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops import elementwise, permute
from jax_ops._src.elementwise.spec import parse
from tests.contract.operations import gradient
from tests.contract.test_sharding import collectives, every_mesh, make_mesh, place
from tests.elementwise.judge import operands_for
from tests.support import BF16, F32, F64, assert_near, assert_same, compile_with, run_with, wide

X = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "order", [" a B c -> c a B", "...c->c...", (2, 0, 1), [-1, 0, -2], np.array([2, 0, 1])], ids=str
)
def test_ways_to_write_an_order(order):
    np.testing.assert_array_equal(permute(X, order), X.transpose(2, 0, 1))


def test_dots_broadcast_from_the_right():
    found = elementwise("...a,a...->a...", X, X[0].T, scales=np.array([1.0, 2.0]))
    np.testing.assert_array_equal(found, np.moveaxis(X + 2 * X[0], -1, 0))


@hypothesis.settings(max_examples=600)
@hypothesis.given(
    st.lists(
        st.sampled_from(["a", "b", "B", ",", "->", "...", ".", " ", "-", "1", "é"]), max_size=9
    ).map("".join)
    | st.text(),
    st.lists(st.lists(st.integers(0, 3), max_size=3).map(tuple), min_size=1, max_size=3),
    st.sampled_from(["", "->ab", "->...a"]),
)
def test_the_parser_gives_modes_or_a_value_error(spec, shapes, ending):
    try:
        modes = parse(spec + ending, shapes)
    except ValueError as error:
        assert repr(spec + ending) in str(error)
        assert "; pass" in str(error)
    else:
        assert [len({*own}) for own in modes] == [len(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: elementwise("abc->ab", X), "leaves mode 'c' out"),
        (lambda: elementwise("aba->ab", X), "repeats mode 'a'"),
        (lambda: elementwise("abc->abcd", X), "mode 'd' only in the result"),
        (lambda: elementwise("abc,cba->abc", X, X), "mode 'c' has extents 4 and 2"),
        (lambda: elementwise("a1c->a1c", X), "has '1' in"),
        (lambda: elementwise("a,a,a,a->a", *[X[0, 0]] * 4), "one, two or three"),
        (lambda: elementwise("abc->abc", X, scales=(1, 2)), "scales has 2 entries"),
        (lambda: permute(X, (0, 1)), "pass each of them once"),
        (lambda: permute(X, (0, 1, 1)), "repeats an axis"),
        (lambda: permute(X, None, unary="erf"), "'softplus'"),
        (lambda: permute(X + 0j, None, unary="exp"), "'exp' does not take complex"),
        (lambda: permute(X + 0j, None, dtype=F32), "pass a complex dtype"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_integers_stay_exact():
    large = np.arange(6).reshape(2, 3) + 2**60
    found = run_with(
        ["elementwise"], lambda a, b: elementwise("ab,ba->ab", a, b, scales=(2, -1)), large, large.T
    )
    np.testing.assert_array_equal(found, large)
    assert jnp.issubdtype(permute(np.int32([1]), None, scale=0.5).dtype, jnp.floating)
    assert permute(X.astype(BF16), None, scale=np.float64(2)).dtype == BF16


def test_random_keys():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    assert (permute(keys, "ab->ba") == keys.T).all()


@pytest.mark.parametrize("combine", [("add", "add"), ("mul", "max")], ids=str)
def test_derivatives_leave_xla_nothing_to_transpose(combine):
    spec, extents = "cbad,db,acbd->abcd", {"a": 2, "b": 3, "c": 4, "d": 5}
    point = *operands_for(spec, extents, [F64] * 3), np.array([0.7, -1.2, 0.4])

    def of(module):
        def call(a, b, c, scales):
            return module.elementwise(
                spec, a, b, c, scales=scales, unary=("sin", "neg", "identity"), combine=combine
            )

        return gradient(call)

    def along_the_third_axis(a, b):
        return jax.vmap(lambda a: elementwise("cbd,db->bcd", a, b, combine=combine[0]), 2)(a)

    for function, count in [(of(jax_ops), 4), (along_the_third_axis, 2)]:
        assert "stablehlo.transpose" not in jax.jit(function).lower(*point[:count]).as_text()
    assert_same(run_with(["elementwise"], of(jax_ops), *point), of(jax_ops.reference)(*point))


def test_a_gate_that_starts_at_zero_trains():
    def loss(module, gate, x):
        return module.elementwise(
            "ab,ba->ab", x, x.T, scales=(1, gate), unary=("identity", "sqrt")
        ).sum()

    for module in (jax_ops, jax_ops.reference):
        d_gate, d_x = jax.grad(loss, (1, 2))(module, 0.0, X[0])  # The root has no slope at 0.
        assert d_gate == pytest.approx(np.sqrt(X[0]).sum())
        np.testing.assert_array_equal(d_x, 1)


def test_complex_gradients():
    def of(module):
        def loss(a, b, scale):
            y = module.elementwise("ab,b->ba", a, b, scales=(scale, 2j), unary=("conj", "neg"))
            return jnp.abs(y + 1).sum()

        return [*jax.grad(loss, (0, 1))(*point), jax.grad(loss, 2)(*point)]

    point = X[0] + 1j * X[1], X[0, 0], 0.5 - 1j
    for ours, plain in zip(of(jax_ops), of(jax_ops.reference), strict=True):
        assert ours.dtype == plain.dtype
        np.testing.assert_allclose(ours, plain, 1e-12)


def test_a_broadcast_operands_gradient_is_summed_wide():
    x, bias = operands_for("ab,a->ab", {"a": 3, "b": 5000}, [BF16, F32])
    _, pullback = jax.vjp(lambda bias: elementwise("ab,a->ba", x, bias, dtype=BF16), bias)
    assert_near(pullback(x.T)[0], wide(x).sum(1), 1e-5)


@pytest.mark.parametrize("members", [3, 2000])
def test_a_batch_of_scales(members):
    scales = np.linspace(0, 1, members)

    def of(module):
        return jax.vmap(lambda scale, x: module.permute(x, "abc->cab", scale=scale), (0, None))

    assert_same(
        run_with(["elementwise"], of(jax_ops), scales, X),
        scales[:, None, None, None] * X.transpose(2, 0, 1),
    )
    assert_same(gradient(of(jax_ops))(scales, X), gradient(of(jax_ops.reference))(scales, X))


@every_mesh
def test_a_sharded_mode_stays_sharded_where_it_goes(kinds):
    mesh = make_mesh(kinds)

    def call(a, b):
        return elementwise("abc,cb->cba", a, b, scales=2.0)

    with jax.set_mesh(mesh):
        placed = place([X, X[0].T], mesh, [P("a", None, "b"), P("b")])
        compiled = compile_with(["elementwise"], call, *placed)
    assert collectives(compiled) == set()
    assert re.search(r"\[2,3,1\].*jax_ops_elementwise", compiled.as_text())
    assert compiled(*placed).sharding.is_equivalent_to(NamedSharding(mesh, P("b", None, "a")), 3)
    np.testing.assert_array_equal(compiled(*placed), 2 * (X + X[0]).T)


def test_promotion():
    assert elementwise("abc,->cba", X.astype(BF16), 2.0, combine="max").dtype == BF16
    small = (X.astype(np.int8) % 8).astype(jnp.int4)
    np.testing.assert_array_equal(permute(small, None, dtype="int8"), small.astype("int8").T)
    with pytest.raises(TypeError, match="to one type; pass dtype"):
        elementwise("abc,abc->abc", X.astype(BF16), X.astype(jnp.float8_e5m2))
