"""One device's k best of each row, by whichever way suits the shapes."""

import jax
import jax.numpy as jnp

from jax_ops._src.core import native
from jax_ops._src.core.ranking import merged
from jax_ops._src.core.signature import Arrays
from jax_ops._src.matmul import kernel, launch
from jax_ops._src.matmul.chunks import Chunk, over_chunks
from jax_ops._src.matmul.reference import Corner, ProductOptions
from jax_ops._src.search import reference


def chunk_for(operands: Arrays, k: int, options: ProductOptions, corner: Corner) -> Chunk:
    whole = Chunk(operands, {}, options, corner)
    shape = (*whole.leading, whole.extent("m"), k)
    dtypes = {"values": options.wide, "indices": jnp.int32}
    return whole._replace(results={n: jax.ShapeDtypeStruct(shape, t) for n, t in dtypes.items()})


def by_sorting(operands: Arrays, k: int, options: ProductOptions, corner: Corner) -> Arrays:
    def select(chunk: Chunk) -> Arrays:
        return reference.select(chunk.operands, k, options, chunk.corner)

    row_bytes = 4 * options.wide.itemsize * options.size_of("n", operands)
    return over_chunks(select, chunk_for(operands, k, options, corner), "m", row_bytes)


def suits_kernel(k: int, columns: int, platform: str) -> bool:
    """On a GPU four threads sort a row's list, so a long one is better left to XLA's sort."""
    return k <= max(128, min(columns // 16, 4096)) or not native.runs_gpu_kernels(platform)


def best(
    operands: Arrays, k: int, options: ProductOptions, platform: str, corner: Corner
) -> Arrays:
    """Indices count from these operands' first column, and `k` is at most their number."""
    if not suits_kernel(k, options.size_of("n", operands), platform):
        return by_sorting(operands, k, options, corner)
    has_mask = options.exclude_diagonal or operands.keys() & {"where", "left_out"}
    if k == 1 and not has_mask and not options.differences:
        found = launch.on_one_device(operands, ("max", "argmax"), options, platform, corner)
        return {"values": found["max"][..., None], "indices": found["argmax"][..., None]}
    found = kernel.call(operands, options, platform, corner, k=k)
    return found if found["values"].shape[-1] == k else merged(found, k)
