"""Fused kernels for JAX that behave like built-in operations."""

from jax_ops import reference
from jax_ops._src.attention.api import dot_product_attention
from jax_ops._src.blocks.api import BlockPtr, block_ptr
from jax_ops._src.core.native import extension as _extension
from jax_ops._src.elementwise.api import elementwise, permute
from jax_ops._src.loss.api import linear_cross_entropy
from jax_ops._src.loss.arguments import TokenStats
from jax_ops._src.matmul.api import matmul_layer_norm, matmul_reduce, matmul_softmax
from jax_ops._src.norm.api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jax_ops._src.norm.arguments import Stats
from jax_ops._src.norm.quantize import Quantized
from jax_ops._src.pairwise.api import Pairwise, pairwise
from jax_ops._src.reduce.api import log_softmax, reduce, softmax
from jax_ops._src.search.api import matmul_top_k, nearest_neighbors

__version__: str = _extension.version

__all__ = [
    "BlockPtr",
    "Pairwise",
    "Quantized",
    "Stats",
    "TokenStats",
    "add_layer_norm",
    "add_rms_norm",
    "block_ptr",
    "dot_product_attention",
    "elementwise",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "matmul_layer_norm",
    "matmul_reduce",
    "matmul_softmax",
    "matmul_top_k",
    "nearest_neighbors",
    "pairwise",
    "permute",
    "reduce",
    "reference",
    "rms_norm",
    "softmax",
]
