import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.support import BF16, F16, F32, assert_same, assert_same_bits, normal

pytestmark = pytest.mark.host

X = normal(np.random.default_rng(0), (2, 3, 8))
WEIGHT = normal(np.random.default_rng(1), 8)


@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference], ids=["ours", "reference"])
@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"weight": np.ones(5)}, ValueError, r"weight has shape \(5,\).*of shape \(8,\)"),
        ({"bias": np.ones((3, 8))}, ValueError, r"bias has shape \(3, 8\).*3 axes that broadcasts"),
        ({"x_bias": 1.0}, ValueError, r"x_bias has shape \(\)"),
        ({"residual": X[0]}, ValueError, r"residual has shape \(3, 8\).*\(2, 3, 8\)"),
        ({"residual": None}, TypeError, "residual must be a JAX or NumPy array"),
        ({"x": X.astype(np.int32)}, TypeError, "x has dtype int32; pass float16"),
        ({"x": X.astype(jnp.float8_e4m3fn)}, TypeError, "x has dtype float8_e4m3fn"),
        ({"weight": WEIGHT.astype(np.complex64)}, TypeError, "weight has dtype complex64"),
        ({"x": 1.0, "residual": 1.0}, ValueError, "has 0 axes"),
        ({"axis": 3}, ValueError, "pass axes from -3 to 2"),
        ({"axis": (2, -1)}, ValueError, "repeats an axis"),
        ({"axis": 1.5}, TypeError, "axis is 1.5; pass an int"),
        ({"epsilon": -1.0}, ValueError, "epsilon is -1.0.*at least 0"),
        ({"epsilon": np.nan}, ValueError, "epsilon is nan"),
        ({"epsilon": 10**400}, ValueError, "epsilon is inf"),
        ({"bias": jax.ShapeDtypeStruct((8,), F32)}, TypeError, "not this ShapeDtypeStruct"),
        ({"epsilon": "1e-6"}, TypeError, "epsilon is '1e-6'"),
        ({"weight_offset": WEIGHT}, TypeError, "weight_offset is"),
        ({"dtype": np.int8}, TypeError, "dtype is int8"),
        ({"dtype": "half-ish"}, TypeError, "is not a dtype"),
        ({"return_stats": "yes"}, TypeError, "pass True or False"),
    ],
)
def test_bad_arguments_are_named(module, wrong, error, message):
    with pytest.raises(error, match=message):
        module.add_layer_norm(**({"x": X, "residual": X} | wrong))


def test_a_traced_epsilon_gets_advice():
    with pytest.raises(TypeError, match=r"epsilon is traced.*static_argnames"):
        jax.jit(jax_ops.rms_norm)(X, epsilon=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"axis": 2},
        {"axis": [-1]},
        {"axis": np.int64(-1)},
        {"epsilon": np.float64(1e-6)},
        {"epsilon": np.array(1e-6)},
        {"weight_offset": 0},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_options_as_users_write_them(options):
    assert_same_bits(jax_ops.layer_norm(X, WEIGHT, **options), jax_ops.layer_norm(X, WEIGHT))


def test_strided_numpy_arrays_and_lists():
    expected = jax_ops.rms_norm(X, WEIGHT)
    assert_same_bits(jax_ops.rms_norm(np.asfortranarray(X), WEIGHT.tolist()), expected)


def test_parameters_and_residual_of_any_float_type():
    small = X.astype(jnp.float8_e4m3fn)
    actual = jax_ops.add_rms_norm(X, small, small[0, 0])
    assert_same_bits(actual, jax_ops.add_rms_norm(X, small.astype(F32), small[0, 0].astype(F32)))


def test_a_parameter_that_broadcasts_along_the_row():
    scale = X[:, :, :1]
    assert_same(jax_ops.rms_norm(X, scale), jax_ops.rms_norm(X) * scale, 1e-6)


@pytest.mark.parametrize(("a", "b", "total"), [(BF16, F32, F32), (F32, F16, F32), (F16, BF16, F32)])
def test_total_has_the_promoted_dtype(a, b, total):
    results = jax_ops.add_rms_norm(X.astype(a), X.astype(b))
    assert [result.dtype for result in results] == [a, total]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.1}, "no dropout_key; pass one key"),
        ({"dropout_rate": 0.1, "dropout_key": 0}, "pass one key"),
        ({"dropout_rate": 2, "dropout_key": jax.random.key(7)}, "at most 1"),
        ({"quantize": "uint8"}, "jnp.float8_e5m2"),
        ({"smooth": np.ones(3)}, "pass quantize too"),
        ({"axis": (0, -2)}, "repeats an axis"),
        ({"axis": 0, "weight": np.ones(3)}, r"pass a weight of shape \(2,\)"),
    ],
    ids=range(7),
)
def test_bad_dropout_quantizing_and_axes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_ops.add_rms_norm(np.ones((2, 3)), np.ones((2, 3)), **options)
