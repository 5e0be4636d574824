import jax
import numpy as np
import pytest

import jax_ops
from tests.matmul.judge import factors
from tests.support import BF16, F32, assert_same, assert_same_bits

pytestmark = pytest.mark.host
A, B = factors(3, 5, 4, F32)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"b": B.T}, ValueError, "K is 4 in a and 5 in b.*transpose_b"),
        ({"a": A[0]}, ValueError, r"a has shape \(4,\); pass a matrix"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "batch axes"),
        ({"a": A.astype(np.int32)}, TypeError, "int8 or int4"),
        ({"op": "median"}, ValueError, "op is 'median'; pass one of 'sum', .*'logsumexp'"),
        ({"op": ()}, TypeError, "op is"),
        ({"b": B[:, :0]}, ValueError, "something to reduce"),
        ({"a": A[None], "axis": 0}, ValueError, "pass -1 to reduce each row"),
        ({"activation": "swish"}, ValueError, "'silu'"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\).*\(3, 5\)"),
        ({"where": np.ones(5)}, TypeError, "pass booleans"),
        ({"scale": np.ones(5)}, ValueError, "one real number"),
        ({"precision": "best"}, ValueError, "precision is 'best'"),
    ],
)
def test_bad_arguments_are_named(wrong, error, message):
    with pytest.raises(error, match=message):
        jax_ops.matmul_reduce(**({"a": A, "b": B, "op": "max"} | wrong))


def test_options_as_users_write_them():
    (result,) = jax_ops.matmul_reduce(
        A.tolist(), B.astype("f8"), [" Max "], axis=1, scale=np.int64(1)
    )
    assert_same_bits(result, jax_ops.matmul_reduce(A.astype("f8"), B, "max"))


def test_a_preset_rounds_the_operands():
    rounded = jax_ops.matmul_reduce(A.astype(BF16), B.astype(BF16), "max")
    assert_same(jax_ops.matmul_reduce(A, B, "max", precision="BF16_BF16_F32"), rounded, 1e-6)
    algorithm = jax.lax.DotAlgorithm(BF16, BF16, F32)
    assert_same(jax_ops.matmul_reduce(A, B, "max", precision=algorithm), rounded, 1e-6)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("op", "identity"), [("argmax", -np.inf), ("argmin", np.inf)])
def test_an_index_is_never_of_an_entry_left_out(op, identity, axis):
    ones, where = np.ones((3, 3), np.float32), np.array([[False, True, True]])

    def indices(**masks):
        bias = np.full(3, identity, np.float32)
        return jax_ops.matmul_reduce(ones, ones, op, axis=axis, bias=bias, **masks).tolist()

    where = where if axis == -1 else where.T
    assert indices(where=where) == [1, 1, 1]
    assert indices(exclude_diagonal=True) == [1, 0, 0]
    assert indices(where=where, exclude_diagonal=True) == [1, 2, 1]
    assert indices(where=np.zeros(3, bool)) == [0, 0, 0]


@pytest.mark.parametrize("module", [jax_ops, jax_ops.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize(("op", "identity"), [("max", -np.inf), ("min", np.inf), ("abs_max", 0)])
def test_the_first_kept_entry_takes_the_gradient_where_all_equal_the_identity(module, op, identity):
    zeros, bias = np.zeros((4, 4), np.float32), np.full((4, 4), identity, np.float32)
    where = np.arange(4)[None] >= np.array([[0], [1], [3], [3]])

    def total(bias, b):
        options = {"bias": bias, "where": where, "exclude_diagonal": True}
        return module.matmul_reduce(zeros, b, op, **options).sum()

    expected = [[0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    for b in (zeros, jax.device_put(zeros, jax.NamedSharding(mesh, jax.P(None, "x")))):
        assert jax.jit(jax.grad(total))(bias, b).tolist() == expected


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("shape", [(3, 1), (1, 3), ()])
@pytest.mark.parametrize("exclude_diagonal", [False, True])
def test_the_first_kept_index_under_a_mask_that_broadcasts(axis, shape, exclude_diagonal):
    where = np.array([False, True, True]).reshape(shape) if shape else np.array(True)
    kept = np.broadcast_to(where, (3, 3)) & ~(np.eye(3, dtype=bool) & exclude_diagonal)
    found = jax_ops.matmul_reduce(
        np.ones((3, 1), np.float32),
        np.full((1, 3), -np.inf, np.float32),
        "argmax",
        axis=axis,
        where=where,
        exclude_diagonal=exclude_diagonal,
    )
    assert found.tolist() == kept.argmax(axis).tolist()


@pytest.mark.parametrize("types", [("int8", "int8"), ("int8", "int4")], ids="-".join)
def test_integer_sums_are_exact_up_to_a_stated_depth(types):
    least = [jax.numpy.iinfo(t).min for t in types]
    depth = (2**31 - 1) // (least[0] * least[1])

    def largest(depth):
        a, b = (
            np.full((1, depth), n, jax.numpy.dtype(t)) for n, t in zip(least, types, strict=True)
        )
        return jax_ops.matmul_reduce(a, b, "max", transpose_b=True)

    assert largest(depth).tolist() == [depth * least[0] * least[1]]
    with pytest.raises(ValueError, match=f"K is {depth + 1}.*at most {depth}"):
        largest(depth + 1)
