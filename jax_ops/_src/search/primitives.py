"""The primitive for the k best of each row, of a product or of distances."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jax_ops._src.core import derivatives
from jax_ops._src.core.backward import Backward
from jax_ops._src.core.operation import Operation
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.ranking import UNFILLED, merged
from jax_ops._src.core.signature import Arrays, Result, Shaped, Signature
from jax_ops._src.matmul import extremes, launch, primitives
from jax_ops._src.matmul.chunks import Chunk
from jax_ops._src.matmul.reference import negated
from jax_ops._src.search import neighbors, reference, selection
from jax_ops._src.search.reference import TopOptions


def _signature(options: TopOptions) -> Signature:
    dtypes = {"values": options.product.wide, "indices": np.dtype(np.int32)}
    return Signature(
        primitives.axes_of(primitives.OPERANDS, options.product),
        {name: Result(("m", "t"), dtype, merged=True) for name, dtype in dtypes.items()},
        whole=frozenset("kt"),
        indexed=options.product.indexed,
        sizes={"t": options.k},
    )


def _forward(
    operands: Arrays, results: Mapping[str, Shaped], options: TopOptions, shard: Shard
) -> Arrays:
    product = options.product
    corner = launch.corner_of(operands, product, shard)
    found = (neighbors.nearest if product.differences else selection.best)(
        operands if options.largest else negated(operands, product),
        min(options.k, product.size_of("n", operands)),
        product,
        shard.platform,
        corner,
    )
    if "n" in shard.assignment:
        indices = found["indices"]
        found["indices"] = jnp.where(indices == UNFILLED, UNFILLED, indices + corner["n"])
        found = {name: shard.gather("n", part, part.ndim - 1) for name, part in found.items()}
        found = merged(found, options.k)
    if product.differences:
        found["values"] = neighbors.from_nearness(found)
    found = reference.as_returned(found, shard.sizes["n"], options)
    return {name: found[name] for name in results}


def _gradients(
    operands: Arrays, results: Mapping[str, Shaped], options: TopOptions, shard: Shard
) -> Arrays:
    corner = launch.corner_of(operands, options.product, shard)
    return extremes.gradients(Chunk(operands, results, options.product, corner))


forward = Operation("matmul_top_k", _signature, reference.forward, _forward)
_backward = Backward(forward, _gradients)
derivatives.define(
    forward,
    saves=lambda operands, *_: [*operands, "indices"],
    pushforward=_backward.pushforward,
    pullback=_backward.pullback,
)
