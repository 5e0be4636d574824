"""Every operation, described once. An entry here puts it through the whole contract suite."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from tests.support import F64, HAS_GPU_KERNELS, normal


def _with_float_indices(results):
    """Every result then has a tangent and a cotangent."""
    dtype = jax.tree.leaves(results)[0].dtype
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "i" else a, results)


@dataclass(frozen=True)
class Entry:
    name: str
    """The public function, and after a dash the variant."""
    call: Callable
    """(function, *arrays) -> results, each of which starts with the axes of the rows."""
    shapes: Callable
    """(the axes of the rows, a size for the other axes) -> the arrays' shapes."""
    row_arguments: tuple[int, ...]
    """The arrays that start with the axes of the rows."""
    forward: tuple[str, ...]
    """The kernels that the value runs."""
    backward: tuple[str, ...]
    """Those that a gradient runs besides."""
    differentiated: tuple[str, ...] = ()
    """Those that the value runs besides, once it is differentiated."""
    sums_rows: bool = False
    """Whether the result is instead one sum over the rows."""
    temporaries: int = 0
    """How many arrays like the first it may hold for each member of a batch."""
    primitive: str = ""
    """If it is not named as its kernel is."""
    knows_its_rows: bool = False
    """Whether a result depends on its row's number, which `shard_map` changes."""

    @property
    def function_name(self):
        return self.name.split("-")[0]

    @property
    def both(self):
        return self.forward + self.differentiated + self.backward

    def ours(self, *arrays):
        return _with_float_indices(self.call(getattr(jax_ops, self.function_name), *arrays))

    def reference(self, *arrays):
        return _with_float_indices(
            self.call(getattr(jax_ops.reference, self.function_name), *arrays)
        )

    def arrays(self, rows=(4, 6), size=12, dtype=F64, seed=0):
        rng = np.random.default_rng(seed)
        return tuple(normal(rng, shape, dtype) for shape in self.shapes(rows, size))


def _norm(name, call, data, parameters):
    def shapes(rows, size):
        return [(*rows, size)] * data + [(size,)] * parameters

    return Entry(name, call, shapes, tuple(range(data)), ("norm",), ("norm_backward",))


def _product(name, call, others, backward=(), **more):
    def shapes(rows, size):
        return [(*rows, size), *others(size)]

    def on_any_rows(f, a, *rest):
        if getattr(a, "ndim", 2) > 1 or a.dtype.kind == "U":
            return call(f, a, *rest)
        return jax.tree.map(lambda result: result[0], call(f, a[None], *rest))

    return Entry(name, on_any_rows, shapes, (0,), ("matmul_reduce",), backward, **more)


def _loss(name, sums_rows, **options):
    def call(f, x, weight, bias):
        is_array = getattr(x, "dtype", np.dtype(str)).kind != "U"
        labels = (x > 0).sum(-1) % 10 if is_array else 0
        return f(x, weight, labels, bias=bias, precision="highest", **options)

    def shapes(rows, size):
        return [(*rows, size), (size, 10), (10,)]

    return Entry(
        name,
        call,
        shapes,
        (0,),
        ("matmul_reduce",),
        (),
        sums_rows=sums_rows,
        temporaries=2,
        primitive="linear_cross_entropy",
    )


def _in_every_row(vector, x):
    """Whole on each device, since `+` refuses explicit shardings that clash."""
    if (found := jax.typeof(vector).sharding).mesh.explicit_axes:
        vector = jax.sharding.reshard(vector, found.update(spec=jax.P()))
    return jnp.expand_dims(vector, range(x.ndim - 1))


def _along_rows(name, call, backward):
    def masked(f, x, gate):
        # Both arrays reach the operation as they are unless they suit each other.
        if getattr(x, "shape", ())[-1:] != getattr(gate, "shape", None):
            return f(x, *["sum"] * (name == "reduce"), axis=-1, where=gate)
        gate = _in_every_row(gate, x)
        return call(f, x + gate, gate > -1.2)

    kernel = "reduce" if name == "reduce" else "softmax"
    return Entry(
        name,
        masked,
        lambda rows, size: [(*rows, size), (size,)],
        (0,),
        (kernel,),
        backward,
        temporaries=1,
    )


def _through_windows(f, x, shift):
    if getattr(x, "shape", ())[-1:] != getattr(shift, "shape", None):
        return f(x, 3, shift)

    def one_row(row):
        ptr = f(row, 3, [[-1], [1], [2], [6], [10]])
        blocks = ptr.load()
        return ptr.advance(1).add(jnp.sin(blocks)).advance(-2).store(blocks).array

    for _ in range(x.ndim - 1):
        one_row = jax.vmap(one_row)
    return one_row(x + _in_every_row(shift, x))


_HALVES = 5 * HAS_GPU_KERNELS
"""A GPU multiplies float32 vectors as float16 copies, and a search has its lists."""


def _pairs(name, call, others, **more):
    """Earlier axes of the rows are batches."""

    def on_any_rows(f, x, *rest):
        arrays = (x, *rest)
        shapes = [getattr(array, "shape", None) for array in arrays]
        if None in shapes or not shapes[0] or shapes[1:] != others(shapes[0][-1]):
            return f(lambda *_: 0.0, x, rest) @ np.ones(0)
        if x.ndim == 1:
            return jax.tree.map(lambda result: result[0], call(f, x[None], *rest))
        if x.ndim == 2:
            return call(f, *arrays)
        return jax.vmap(lambda x: on_any_rows(f, x, *rest))(x)

    def shapes(rows, size):
        return [(*rows, size), *others(size)]

    return Entry(
        f"pairwise-{name}", on_any_rows, shapes, (0,), ("pairs",), (), temporaries=_HALVES, **more
    )


def _smoothed(f, x, y, values, width):
    if jax.typeof(width).sharding.spec.reduced:  # JAX refuses arithmetic on it.
        width = jax.reshard(width, jax.P())

    def gaussian(x, y):
        return jnp.exp(-jnp.sum((x - y) ** 2) / (x.size + 1 + 10 * width**2))

    return f(gaussian, x, y, precision="highest") @ values


def _attended(f, x, y, values):
    scores = f(
        lambda x, y: jax.nn.softplus(x @ y[0]) / 3,
        x,
        (y, np.arange(10)),
        where=lambda _, y: y[1] != 3,
        precision="highest",
    )
    return scores.softmax() @ values, scores.reduce("logsumexp", 1)


def _searched(f, x, y):
    return f(jnp.dot, x, y, precision="highest").top_k(2)


def _attention(f, query, key, value):
    """Each row is a query of two heads, so that a shard of the rows is a call of its own."""
    shape, heads = getattr(query, "shape", ()), (2, getattr(key, "shape", (0,))[-1])
    if shape[-2:] != heads:
        return f(np.ones(()), key, value)
    options = {"softcap": 3.0, "mask_fn": lambda head, _, j: j != head, "precision": "highest"}
    if len(shape) == 2:
        return tuple(x[0] for x in f(query[None], key, value, return_residual=True, **options))
    return f(query, key, value, return_residual=True, **options)


ENTRIES = [
    _norm("rms_norm", lambda f, x, w: f(x, w, weight_offset=1.0), 1, 1),
    _norm("layer_norm", lambda f, x, w, b: f(x, w, b, return_stats=True), 1, 2),
    _norm("add_rms_norm", lambda f, x, r, w: f(x, r, w), 2, 1),
    _norm("add_layer_norm", lambda f, x, r, w, c: f(x, r, w, x_bias=c, return_stats=True), 2, 2),
    _product(
        "matmul_reduce",
        lambda f, a, b: f(a, b, "max", transpose_b=True, precision="highest"),
        lambda size: [(10, size)],
    ),
    _product(
        "matmul_softmax",
        lambda f, a, b: f(a, b, scale=0.3, precision="highest"),
        lambda size: [(size, 10)],
        backward=("softmax_backward",),
        differentiated=("softmax",),
    ),
    _product(
        "matmul_layer_norm",
        lambda f, a, b, w: f(a, b, w, precision="highest"),
        lambda size: [(size, 10), (10,)],
        backward=("norm_backward",),
        differentiated=("norm",),
    ),
    _product(
        "matmul_top_k",
        lambda f, a, b: f(a, b, 3, transpose_b=True, precision="highest"),
        lambda size: [(10, size)],
        temporaries=3,
        primitive="matmul_top_k",
    ),
    _product(
        "nearest_neighbors",
        lambda f, q, p: f(q, p, 2),
        lambda size: [(10, size)],
        temporaries=3,
        primitive="matmul_top_k",
    ),
    _loss("linear_cross_entropy-tokens", False, reduction="none", return_stats=True),
    _loss("linear_cross_entropy-sum", True, reduction="sum", z_loss=0.01),
    Entry(
        "layer_norm-columns",
        lambda f, x, w: f(x, w, axis=-2, return_stats=True),
        lambda rows, size: [(*rows, size, 3), (size,)],
        (0,),
        ("norm",),
        ("norm_backward",),
    ),
    Entry(
        "add_rms_norm-dropout",
        lambda f, x, r, w: f(x, r, w, dropout_rate=0.25, dropout_key=jax.random.key(0)),
        lambda rows, size: [(*rows, size), (*rows, size), (size,)],
        (0, 1),
        ("norm",),
        ("norm_backward",),
        knows_its_rows=True,
    ),
    _pairs("product", _smoothed, lambda size: [(10, size), (10, 2), ()]),
    _pairs("softmax", _attended, lambda size: [(10, size), (10, 20)]),
    _pairs("top_k", _searched, lambda size: [(10, size)]),
    Entry(
        "dot_product_attention",
        _attention,
        lambda rows, size: [(*rows, 2, size), (10, 1, size), (10, 1, 20)],
        (0,),
        ("pairs",),
        (),
        temporaries=1 + _HALVES,  # Few queries are gathered from all their heads into one tile.
    ),
    _along_rows("reduce", lambda f, x, m: f(x, ("var", "logsumexp"), -1, where=m), ()),
    _along_rows("softmax", lambda f, x, m: f(x, where=m), ("softmax_backward",)),
    _along_rows("log_softmax", lambda f, x, _: f(x), ("softmax_backward",)),
    Entry(
        "block_ptr",
        _through_windows,
        lambda rows, size: [(*rows, size), (size,)],
        (0,),
        ("block_load", "block_add", "block_store"),
        (),
        temporaries=2,
    ),
    Entry(
        "permute",
        lambda f, x, scale: f(x, "...ab->...ba", scale=scale),
        lambda rows, size: [(*rows, size, 3), ()],
        (0,),
        ("elementwise",),
        (),
    ),
    Entry(
        "elementwise",
        lambda f, x, w, b: f(
            "...a,ba,a->...ab", x, w, b, unary=("identity", "tanh", "neg"), combine=("add", "mul")
        ),
        lambda rows, size: [(*rows, size), (2, size), (size,)],
        (0,),
        ("elementwise",),
        (),
    ),
]

every_operation = pytest.mark.parametrize("op", ENTRIES, ids=lambda entry: entry.name)


def scalar(function):
    """A loss that is not linear in any result, and that no two elements enter alike."""

    def loss(*arrays):
        leaves = jax.tree.leaves(function(*arrays))
        return sum(jnp.sin(leaf + 0.3).sum() for leaf in leaves)

    return loss


def gradient(function):
    """The gradient of `scalar(function)` with respect to every array."""
    return lambda *arrays: jax.grad(scalar(function), tuple(range(len(arrays))))(*arrays)
