"""Temporaries that must not grow with a broadcast, a batch or a loop. Nothing here is run."""

import jax
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops

pytestmark = pytest.mark.large
N = 16384


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def mebibytes(function, *types):
    return jax.jit(function).lower(*types).compile().memory_analysis().temp_size_in_bytes / 2**20


@pytest.mark.parametrize("mask", [(N, 1), (N,), ()], ids=["rows", "columns", "all"])
def test_a_mask_is_not_expanded(mask):
    def of_product(a, b, where):
        options = {"where": where, "exclude_diagonal": True}
        return [jax_ops.matmul_reduce(a, b, "argmax", axis=axis, **options) for axis in (-1, -2)]

    where = like(*mask, dtype=bool)
    assert mebibytes(of_product, like(N, 64), like(64, N), where) < 64
    assert mebibytes(lambda x, m: jax_ops.softmax(x, where=m), like(N, N), where) < 64
    assert (
        mebibytes(lambda x, m: jax_ops.reduce(x, "argmax", None, where=m), like(N, N), where) < 64
    )


def test_a_mask_is_not_expanded_along_the_axes_that_stay():
    types = like(64, 2048, 2048), like(64, 2048, 1, dtype=bool)
    for name in ("sum", "var"):
        ours = mebibytes(lambda x, m, name=name: jax_ops.reduce(x, name, 0, where=m), *types)
        assert ours < mebibytes(lambda x, m, name=name: getattr(x, name)(0, where=m), *types) + 64


@pytest.mark.parametrize("batched", [lambda f: f, jax.vmap], ids=["whole", "vmap"])
def test_what_is_constant_along_each_row_is_not_expanded(batched):
    softmax = batched(lambda x, m: jax_ops.softmax(x, where=m))
    assert mebibytes(softmax, like(N, N), like(N, 1, dtype=bool)) < 64
    norm = batched(jax_ops.rms_norm)
    assert mebibytes(norm, like(N, N), like(N, 1)) < 64

    def pullback(f):
        return lambda x, w, c: jax.vjp(f, x, w)[1](c)

    types = like(N, N), like(N, 1), like(N, N)
    plain = mebibytes(pullback(batched(jax_ops.reference.rms_norm)), *types)
    assert mebibytes(pullback(norm), *types) < plain + 64


@pytest.mark.parametrize(("axis", "width"), [(-1, 1024), (0, 4096)])
def test_an_ensemble_that_shares_x_holds_one_gradient_of_it(axis, width):
    def step(x, weights, cotangent):
        ensemble = jax.vmap(lambda x, w: jax_ops.layer_norm(x, w, axis=axis), (None, 0))
        return jax.vjp(lambda x: ensemble(x, weights), x)[1](cotangent)

    assert mebibytes(step, like(4096, 1024), like(64, width), like(64, 4096, 1024)) < 64


@pytest.mark.parametrize("tokens", [(4, 2048), (16, 256), (8192,)], ids=str)
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_loss_holds_one_chunk(tokens, is_tied):
    def loss(*arrays):
        return jax_ops.linear_cross_entropy(*arrays, reduction="sum", transpose_weight=is_tied)

    weight = like(49152, 576) if is_tied else like(576, 49152)
    types = like(*tokens, 576), weight, like(*tokens, dtype="int32")
    assert mebibytes(jax.value_and_grad(loss, (0, 1)), *types) < 1024 + 128


@pytest.mark.parametrize("tokens", [32, 700, 2048])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [("float32", {}), ("bfloat16", {"label_smoothing": 0.1}), ("float16", {"softcap": 30.0})],
    ids=["float32", "bfloat16", "float16"],
)
def test_the_loss_in_a_differentiated_scan_keeps_no_more_than_plain_jax(tokens, dtype, options):
    def ours(x, weight, labels):
        return jax_ops.linear_cross_entropy(x, weight, labels, reduction="sum", **options)

    def plain(x, weight, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x @ weight, labels).sum()

    def kept(loss):
        """For each further step."""
        fewer, more = (
            mebibytes(
                _scanned_step(loss),
                like(768, 50304, dtype=dtype),
                like(steps, tokens, 768, dtype=dtype),
                like(steps, tokens, dtype="int32"),
            )
            for steps in (64, 128)
        )
        return (more - fewer) / 64

    assert kept(ours) <= 1.001 * kept(plain)


def _scanned_step(loss):
    return jax.grad(lambda w, x, y: jax.lax.map(lambda a: loss(a[0], w, a[1]), (x, y)).sum())


@pytest.mark.parametrize("given", ["explicit", "automatic", "in_shardings"])
@pytest.mark.parametrize("sharded", ["tokens", "vocabulary"])
def test_a_sharded_scan_keeps_what_is_smaller_on_each_device(given, sharded):
    """The logits of all the tokens are larger than the weight, but those of one device are not."""
    kind = jax.sharding.AxisType.Explicit if given == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((6,), ("d",), (kind,), devices=jax.devices("cpu"))
    specs = (P(), P(None, "d"), P(None, "d")) if sharded == "tokens" else (P(None, "d"), P(), P())
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    types = like(768, 50304), like(64, 2400, 768), like(64, 2400, dtype="int32")
    step = _scanned_step(lambda *a: jax_ops.linear_cross_entropy(*a, reduction="sum"))
    if given == "in_shardings":
        if jax.default_backend() != "cpu":
            pytest.skip("the default back end's devices are the ones counted")
        lowered = jax.jit(step, in_shardings=shardings).lower(*types)
    else:
        lowered = jax.jit(step).lower(
            *(t.update(sharding=s) for t, s in zip(types, shardings, strict=True))
        )
    is_known = (given, sharded) == ("explicit", "vocabulary")
    each_step = 4 * (768 * 50304 / 6 if is_known else 2400 * 50304 / 6)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1.15 * 64 * each_step
