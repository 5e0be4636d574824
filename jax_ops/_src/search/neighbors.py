"""One device's exact nearest neighbours.

The kernel can sum squared differences, which is exact but leaves the tensor cores idle. So for many
dimensions a product picks a few more than k candidates, their differences rank them, and a bound on
the product's rounding certifies that nothing nearer was passed over. Queries that it cannot
certify are searched again by differences.
"""

import math

import jax
import jax.numpy as jnp

from jax_ops._src.core import native
from jax_ops._src.core.layout import places
from jax_ops._src.core.numerics import nan_where
from jax_ops._src.core.ranking import UNFILLED, merged
from jax_ops._src.core.signature import Arrays
from jax_ops._src.matmul import kernel
from jax_ops._src.matmul.chunks import Chunk, over_chunks
from jax_ops._src.matmul.reference import Corner, ProductOptions, multiply
from jax_ops._src.search import reference, selection

# Below either, differences take less time than the filter's own steps.
FILTER_FROM_DIMENSIONS, FILTER_FROM_TERMS = 17, 1 << 31
_FEW_QUERIES, _MANY_POINTS = 4, 1 << 15
_RESCAN_PAIRS = 1 << 28


def nearest(
    operands: Arrays, k: int, options: ProductOptions, platform: str, corner: Corner
) -> Arrays:
    """Values are as `reference.nearness` gives them."""
    whole = Chunk(operands, {}, options, corner)
    m, n, depth = map(whole.extent, "mnk")
    candidates = min(k + max(k // 4, min(3 * k, 6)), n)
    if not selection.suits_kernel(k, n, platform):
        return selection.by_sorting(operands, k, options, corner)
    if native.runs_gpu_kernels(platform):
        if m <= _FEW_QUERIES and n >= _MANY_POINTS:
            return _from_stored_distances(whole, k, platform)
        terms = math.prod(whole.leading) * m * n * depth
        if depth >= FILTER_FROM_DIMENSIONS and terms >= FILTER_FROM_TERMS:
            return _filtered(whole, k, candidates, platform)
    return _by_differences(whole, k, platform)


def _measured(whole: Chunk, indices: jax.Array) -> Arrays:
    def measure(chunk: Chunk) -> Arrays:
        named = chunk.operands["indices"]
        values = reference.nearness(reference.distances_to(chunk.operands, named, whole.options))
        return {"values": jnp.where(named == UNFILLED, -jnp.inf, values)}

    results = {"values": jax.ShapeDtypeStruct(indices.shape, whole.options.wide)}
    chunk = whole._replace(operands=whole.operands | {"indices": indices}, results=results)
    row_bytes = indices.shape[-1] * whole.extent("k") * whole.options.wide.itemsize
    return over_chunks(measure, chunk, "m", row_bytes) | {"indices": indices}


def from_nearness(found: Arrays) -> jax.Array:
    values = found["values"]
    is_nan = (values == -jnp.inf) & (found["indices"] != UNFILLED)
    return nan_where(is_nan, jnp.where(values > jnp.finfo(values.dtype).min, values, -jnp.inf))


def _by_differences(whole: Chunk, k: int, platform: str) -> Arrays:
    operands, _, options, corner = whole
    widened = operands | {name: operands[name].astype(options.wide) for name in "ab"}
    return selection.best(widened, k, options, platform, corner)


def _from_stored_distances(whole: Chunk, k: int, platform: str) -> Arrays:
    """A tile of so few rows would be nearly empty. XLA works out their distances as fast as the
    points can be read, and the kernel selects among them as the bias of a product of zeros."""
    operands, _, options, corner = whole
    distances = multiply(operands, options)
    dtype = jnp.bfloat16 if options.wide == jnp.float32 else options.wide
    stand_ins = {
        name: jnp.zeros_like(distances, dtype, (1,) * (distances.ndim - 1) + (rows, 1))
        for name, rows in [("a", 1), ("b", whole.extent("n"))]
    }
    per_query = {"bias": reference.nearness(distances)}
    per_query |= kernel.masks_of(operands, options, corner)
    found = selection.best(
        stand_ins | {name: array[..., None, :] for name, array in per_query.items()},
        k,
        options._replace(differences=False, exclude_diagonal=False, exact=False),
        platform,
        corner,
    )
    return {name: array[..., 0, :] for name, array in found.items()}


def _center(operands: Arrays) -> jax.Array:
    """Of a sample of the points. Any center gives right answers, and a good one fewer rescans."""
    step = max(operands["b"].shape[-2] // 1024, 1)
    sample = operands["b"][..., ::step, :]
    counts = jnp.isfinite(sample)
    if "where" in operands and all(size == 1 for size in operands["where"].shape[:-1]):
        counts &= operands["where"][..., ::step].swapaxes(-1, -2)
    return jnp.nan_to_num(jnp.mean(sample, -2, keepdims=True, where=counts))


def _split(array: jax.Array, order: str) -> jax.Array:
    """High and low bfloat16 parts, side by side, so that one product sums hh + hl + lh."""
    high = jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)
    parts = {"h": high, "l": array - high}
    return jnp.concatenate([parts[name].astype(jnp.bfloat16) for name in order], -1)


def _flushable(array: jax.Array) -> jax.Array | float:
    """The squared norm of each row's subnormal part, s, which gfx90a's MFMA takes for zeros.

    That moves 2 q·p by at most 2 |s| |p|, which is below t |p|² + |s|² / t for any t. Only in
    float16 are subnormal numbers large enough to count.
    """
    if array.dtype != jnp.float16:
        return 0.0
    wide = array.astype(jnp.float32)
    return jnp.square(jnp.where(jnp.abs(wide) < 2.0**-14, wide, 0)).sum(-1)


def _filtered(whole: Chunk, k: int, candidates: int, platform: str) -> Arrays:
    operands, _, options, corner = whole
    queries, points = operands["a"], operands["b"]
    is_split = queries.dtype.itemsize > 2  # Products of 16-bit floats are exact as they are.
    if is_split:
        center = _center(operands)
        queries, points = ((array - center).astype(jnp.float32) for array in (queries, points))
    query_norms, point_norms = (
        jnp.square(array.astype(jnp.float32)).sum(-1) for array in (queries, points)
    )
    if is_split:
        queries, points = _split(queries, "hhl"), _split(points, "hlh")

    # Rounding moves |q|² - 2 q·p + |p|² by less than error * (|q|² + |p|²). The split drops three
    # terms of 2^-16, and tensor cores truncate each of their sums. A score allows for its point's
    # share of that, so that one far point does not loosen the bound for all.
    error = is_split * 2.0**-14 + (points.shape[-1] + 16) * 2.0**-22
    error *= 2 if queries.dtype == jnp.float16 else 1  # For `_flushable`.
    least_query, least_point = (
        (1 - error) * norms - _flushable(array) / (error / 2)
        for array, norms in [(queries, query_norms), (points, point_norms)]
    )
    bias = jnp.where(jnp.isfinite(point_norms), least_point / -2, -jnp.inf)
    scored = selection.best(
        operands | {"a": queries, "b": points, "bias": bias[..., None, :]},
        candidates,
        options._replace(differences=False, exact=False, wide=jnp.dtype(jnp.float32)),
        platform,
        corner,
    )
    found = merged(_measured(whole, scored["indices"]), k)

    others_from = least_query - 2 * scored["values"][..., -1]
    farthest = -found["values"][..., -1]
    is_in_range = (query_norms < 1e30) & (farthest < 1e37)  # float32 has not overflowed.
    certified = is_in_range & (farthest + 1e-30 < others_from.astype(options.wide))
    certified |= scored["indices"][..., -1] == UNFILLED
    return _rescanned(whole, found, certified, platform)


def _rescanned(whole: Chunk, found: Arrays, certified: jax.Array, platform: str) -> Arrays:
    operands, _, options, corner = whole
    pairs_per_query = math.prod(whole.leading) * whole.extent("n")
    length = min(max(_RESCAN_PAIRS // pairs_per_query // 128, 1) * 128, whole.extent("m"))
    order = jax.lax.sort((certified, places(certified.shape, -1)), num_keys=1)[1][..., None]
    doubtful = jnp.sum(~certified, -1, jnp.int32).max()
    masks = kernel.masks_of(operands, options, corner)

    def rescan(state: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        start, found = state
        rows = jax.lax.dynamic_slice_in_dim(order, start, length, -2)

        def of_rows(array: jax.Array) -> jax.Array:
            return jnp.take_along_axis(array, rows, -2, mode="clip")

        some = operands | {"a": of_rows(operands["a"])}
        if "left_out" in masks:
            some["left_out"] = of_rows(masks["left_out"])
        again = _by_differences(
            Chunk(some, {}, options._replace(exclude_diagonal=False), corner),
            found["values"].shape[-1],
            platform,
        )
        to = jnp.where(of_rows(certified[..., None]), UNFILLED, rows)[..., 0]
        at = (*(places(to.shape, axis) for axis in range(to.ndim - 1)), to)
        return start + length, {n: found[n].at[at].set(again[n], mode="drop") for n in found}

    return jax.lax.while_loop(
        lambda state: state[0] < doubtful, rescan, (jnp.zeros_like(doubtful), found)
    )[1]
