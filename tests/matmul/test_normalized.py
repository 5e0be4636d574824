import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from tests.contract.test_sharding import AUTO, make_mesh
from tests.matmul.judge import INT8, exact_product, factors
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    TOLERANCE,
    assert_near,
    assert_same,
    compile_with,
    normal,
    run_with,
    wide,
)

# On a GPU, the first two multiply twice and the others store the product.
every_method = pytest.mark.parametrize(
    ("dtype", "k"), [(BF16, 24), (F16, 128), (BF16, 520), (F32, 24), (INT8, 24)], ids=str
)


def operands(dtype, n, k):
    return *factors(70, n, k, dtype), 1e-4 if dtype == INT8 else 3.0


@every_method
@pytest.mark.parametrize("n", [304, 299])
def test_softmax(dtype, k, n):
    a, b, scale = operands(dtype, n, k)
    where = np.random.default_rng(0).random((70, n)) < 0.5
    where[3] = False
    weights = np.exp(exact_product(a, b, scale=scale)[0]) * where * ~np.eye(70, n, dtype=bool)
    options = {"scale": scale, "exclude_diagonal": True, "precision": "highest"}
    result = run_with(
        ["matmul_reduce"],
        lambda a, b, where: jax_ops.matmul_softmax(a, b, where=where, **options),
        a,
        b,
        where,
    )
    assert result.dtype == (F32 if dtype == INT8 else dtype)
    assert_near(
        result,
        weights / np.maximum(weights.sum(1, keepdims=True), 1e-300),
        TOLERANCE[result.dtype],
        axis=-1,
    )


@every_method
@pytest.mark.parametrize("weight_shape", [(304,), (70, 304)], ids=str)
def test_layer_norm(dtype, k, weight_shape):
    a, b, scale = operands(dtype, 304, k)
    rng = np.random.default_rng(0)
    weight, offset = normal(rng, weight_shape, BF16), normal(rng, 304)
    values = exact_product(a, b, scale=scale)[0]
    exact = (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True) * wide(
        weight
    ) + offset
    options = {"scale": scale, "bias": np.float32(50), "epsilon": 0, "precision": "highest"}
    result = run_with(
        ["matmul_reduce"],
        lambda *arrays: jax_ops.matmul_layer_norm(*arrays, **options),
        a,
        b,
        weight,
        offset,
    )
    assert_near(result, exact, TOLERANCE[result.dtype], axis=-1)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_layer_norm_about_a_large_mean(dtype):
    """A constant row shows the mean's error, divided by the root of epsilon."""
    a, b = np.zeros((4, 16), dtype), np.zeros((16, 20_001), dtype)
    bias = normal(np.random.default_rng(0), (4, 20_001), F32, 2000)
    bias[2:] = [[2001], [-8005]]
    result = run_with(
        ["matmul_reduce"], lambda a, b, c: jax_ops.matmul_layer_norm(a, b, bias=c), a, b, bias
    )
    assert not np.any(result[2:])
    values = wide(bias[:2])
    exact = (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)
    assert_near(result[:2], exact, max(TOLERANCE[dtype], 1e-4), axis=-1)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_row_that_a_large_negative_bias_masks_whole(dtype):
    """As in attention. The sum of the exponentials would be lost in their logsumexp."""
    a, b = factors(4, 300, 16, dtype)
    bias = np.full(300, -1e9, F32)
    assert_near(
        jax_ops.matmul_softmax(a, b, bias=bias), np.full((4, 300), 1 / 300), TOLERANCE[dtype]
    )
    d_b = jax.grad(lambda b: jax_ops.matmul_reduce(a, b, "logsumexp", bias=bias).sum())(b)
    assert_near(d_b, np.tile(wide(a).sum(0)[:, None] / 300, 300), 2e-2)


@pytest.mark.parametrize("name", ["matmul_softmax", "matmul_layer_norm"])
@pytest.mark.parametrize("n", [10, 9])
def test_sharded_columns(name, n):
    a, b = factors(6, n, 4, F64)

    def function(a, b):
        return getattr(jax_ops, name)(a, jax.lax.with_sharding_constraint(b, P(None, "b")))

    with jax.set_mesh(make_mesh((AUTO, AUTO))):
        compiled = compile_with(["matmul_reduce"], function, a, b)
    assert n == 9 or "f64[1,6,5]" in compiled.as_text()
    assert_same(compiled(a, b), getattr(jax_ops.reference, name)(a, b))


@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("width", [777, 20_001])
def test_constant_rows_normalize_to_zero(module, width):
    """The products are exact, since XLA may fuse their rounding away."""
    a, b = np.array([[1], [4], [-(2**17)]], F32), np.full((1, width), 8004.3, F32)
    assert not module.matmul_layer_norm(a, b).any()
    assert module.matmul_reduce(a, b, "var").max() < 1e-9
