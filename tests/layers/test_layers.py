"""Each layer against the stock one, option by option, with parameters swapped both ways."""

import inspect

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization

from jax_ops.layers import equinox as our_equinox
from jax_ops.layers import linen as our_linen
from jax_ops.layers import nnx as our_nnx
from tests.support import BF16, F16, F32, F64, TOLERANCE, assert_same, normal, run_with

KINDS = ["LayerNorm", "RMSNorm"]
KERNELS = ["norm", "norm_backward"]
SHAPE = (4, 6, 8)
RANDOM = jax.nn.initializers.normal(1.0)
FLAX_OPTIONS = [
    (F32, {}),
    (BF16, {}),
    (F64, {}),
    (F32, {"epsilon": 0.5}),
    (BF16, {"dtype": BF16}),
    (F32, {"dtype": BF16}),
    (F32, {"dtype": F64, "param_dtype": F64}),
    (F16, {"param_dtype": BF16}),
    (BF16, {"use_scale": False}),
    (F32, {"use_bias": False}),
    (F32, {"reduction_axes": (1, 2)}),
    (F32, {"reduction_axes": 1, "feature_axes": 1}),
    (F32, {"reduction_axes": [-1, 0], "feature_axes": 1}),
    (F32, {"use_fast_variance": False}),
]
LINEN_OPTIONS = [
    (F32, {"reduction_axes": (1, 2), "feature_axes": (2, 1)}),
    (F32, {"force_float32_reductions": False}),
]


def draw(dtype, shape=SHAPE):
    return normal(np.random.default_rng(0), shape, dtype, mean=0.5)


def flax_options(kind, options):
    options = {"scale_init": RANDOM, "bias_init": RANDOM} | options
    return {n: v for n, v in options.items() if kind == "LayerNorm" or "bias" not in n}


def assert_agree(ours, stock, parameters, x):
    def with_gradients(apply):
        def both(parameters, x):
            y, pullback = jax.vjp(apply, parameters, x)
            return y, pullback(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))

        return both

    found = run_with(KERNELS, with_gradients(ours), parameters, x)
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(with_gradients(stock))(parameters, x)
    tolerance = max(TOLERANCE[leaf.dtype] for leaf in jax.tree.leaves(expected))
    assert_same(found, expected, 2 * tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "modules",
    [None, (our_linen, linen), (our_equinox, equinox.nn)],
    ids=["nnx", "linen", "equinox"],
)
def test_arguments_and_defaults_are_the_stock_ones(modules, kind):
    ours, stock = modules or (our_nnx, nnx)

    def defaults(module):
        parameters = inspect.signature(getattr(module, kind).__init__).parameters
        return {name: parameter.default for name, parameter in parameters.items()}

    assert defaults(ours) == defaults(stock)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "options"), FLAX_OPTIONS, ids=str)
def test_nnx(kind, dtype, options):
    features = SHAPE[options.get("feature_axes", -1)]
    (ours, our_state), (stock, stock_state) = (
        nnx.split(getattr(module, kind)(features, rngs=nnx.Rngs(0), **flax_options(kind, options)))
        for module in (our_nnx, nnx)
    )
    assert_same(our_state, stock_state, 0)
    assert_agree(
        lambda state, x: nnx.merge(ours, state)(x),
        lambda state, x: nnx.merge(stock, state)(x),
        stock_state,
        draw(dtype),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "options"), FLAX_OPTIONS + LINEN_OPTIONS, ids=str)
def test_linen(kind, dtype, options):
    ours, stock = (getattr(m, kind)(**flax_options(kind, options)) for m in (our_linen, linen))
    x, key = draw(dtype), jax.random.key(0)
    variables = jax.jit(stock.init)(key, x)
    assert_same(jax.jit(ours.init)(key, x), variables, 0)
    assert_agree(ours.apply, stock.apply, variables, x)


def test_a_linen_model_swaps_checkpoints_both_ways():
    def model(layers):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                return layers.RMSNorm(scale_init=RANDOM)(layers.LayerNorm(bias_init=RANDOM)(x))

        return Model()

    x = draw(F32)
    for writer, reader in [(model(our_linen), model(linen)), (model(linen), model(our_linen))]:
        written = writer.init(jax.random.key(1), x)
        blank = reader.init(jax.random.key(2), x)
        read = serialization.from_bytes(blank, serialization.to_bytes(written))
        assert_same(reader.apply(read, x), writer.apply(written, x), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["mask", "axis_name", "complex", "integer"])
def test_what_the_kernels_lack_is_the_stock_call(kind, case):
    x = {"complex": draw(F32) * (1 + 2j), "integer": (9 * draw(F32)).astype("int32")}.get(
        case, draw(F32)
    )
    options = flax_options(kind, {"axis_name": "batch"} if case == "axis_name" else {})
    call = {"mask": x[0] > 0} if case == "mask" else {}

    def outputs(nnx_layers, linen_layers):
        first = getattr(nnx_layers, kind)(8, rngs=nnx.Rngs(0), **options)
        second = getattr(linen_layers, kind)(**options)
        return jax.jit(
            jax.vmap(
                lambda x: (first(x, **call), second.init_with_output(jax.random.key(0), x, **call)),
                axis_name="batch",
            )
        )(x)

    found, expected = outputs(our_nnx, our_linen), outputs(nnx, linen)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (F32, 8, {}),
        (BF16, 8, {"dtype": F32}),
        (F16, 8, {"dtype": F16}),
        (F64, (6, 8), {"eps": 0.5}),
        (F32, 8, {"use_weight": False}),
        (F32, [6, 8], {"use_bias": False}),
    ],
    ids=str,
)
def test_equinox(kind, dtype, shape, options, tmp_path):
    ours, stock = (getattr(m, kind)(shape, **options) for m in (our_equinox, equinox.nn))
    trained = jax.tree.map(lambda leaf: leaf + draw(leaf.dtype, leaf.shape), stock)
    equinox.tree_serialise_leaves(tmp_path / "stock", trained)
    ours = equinox.tree_deserialise_leaves(tmp_path / "stock", ours)
    equinox.tree_serialise_leaves(tmp_path / "ours", ours)
    stock = equinox.tree_deserialise_leaves(tmp_path / "ours", stock)
    assert_same(stock, trained, 0)

    def batched(layer):
        return lambda leaves, x: jax.vmap(jax.tree.structure(layer).unflatten(leaves))(x)

    x = draw(dtype, (5, *stock.shape))
    assert_agree(batched(ours), batched(stock), jax.tree.leaves(ours), x)


@pytest.mark.parametrize("kind", KINDS)
def test_equinox_passes_state_on_and_refuses_a_batch(kind):
    layer, x = getattr(our_equinox, kind)(8), jnp.asarray(draw(F32, (8,)))
    y, state = layer(x, "state", key=jax.random.key(0))
    assert state == "state"
    assert_same(equinox.nn.Sequential([layer])(x), y, 0)
    with pytest.raises(ValueError, match="vmap"):
        layer(x[None])


def test_unusual_settings_are_the_stock_call():
    x, key = draw(F32), jax.random.key(0)

    def outputs(linen_layers, equinox_layers):
        def of(epsilon, **options):
            layer = linen_layers.LayerNorm(epsilon, **options)
            return layer.init_with_output(key, x, capture_intermediates=True)

        shared = equinox.tree_at(lambda n: n.weight, equinox_layers.LayerNorm(8), jnp.array(2.0))
        return jax.jit(of)(0.5), of(0.5, reduction_axes=()), shared(x[0, 0])

    assert_same(outputs(our_linen, our_equinox), outputs(linen, equinox.nn), 1e-6)


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_a_layer_may_take_the_stock_layers_name(monkeypatch, library, kind):
    """As when a model that cannot be edited is patched. With a mask the stock call runs."""
    ours, stock = (our_linen, linen) if library == "linen" else (our_nnx, nnx)
    x = draw("float32", (2, 8))

    def masked():
        if library == "linen":
            return getattr(stock, kind)().init_with_output(jax.random.key(0), x, mask=x > -1)[0]
        return getattr(stock, kind)(8, rngs=stock.Rngs(0))(x, mask=x > -1)

    expected = masked()
    monkeypatch.setattr(stock, kind, getattr(ours, kind))
    assert_same(masked(), expected)
