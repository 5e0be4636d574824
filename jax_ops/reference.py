"""Every operation's definition in plain JAX, with the same signature and checks."""

from jax_ops._src.attention import api as _attention
from jax_ops._src.blocks import api as _blocks
from jax_ops._src.core.twin import plain_twin as _twin
from jax_ops._src.elementwise import api as _elementwise
from jax_ops._src.loss import api as _loss
from jax_ops._src.matmul import api as _matmul
from jax_ops._src.norm import api as _norm
from jax_ops._src.pairwise import api as _pairwise
from jax_ops._src.reduce import api as _reduce
from jax_ops._src.search import api as _search

add_layer_norm = _twin(_norm.add_layer_norm)
add_rms_norm = _twin(_norm.add_rms_norm)
block_ptr = _twin(_blocks.block_ptr)
dot_product_attention = _twin(_attention.dot_product_attention)
elementwise = _twin(_elementwise.elementwise)
layer_norm = _twin(_norm.layer_norm)
linear_cross_entropy = _twin(_loss.linear_cross_entropy)
log_softmax = _twin(_reduce.log_softmax)
matmul_layer_norm = _twin(_matmul.matmul_layer_norm)
matmul_reduce = _twin(_matmul.matmul_reduce)
matmul_softmax = _twin(_matmul.matmul_softmax)
matmul_top_k = _twin(_search.matmul_top_k)
nearest_neighbors = _twin(_search.nearest_neighbors)
pairwise = _twin(_pairwise.pairwise)
permute = _twin(_elementwise.permute)
reduce = _twin(_reduce.reduce)
rms_norm = _twin(_norm.rms_norm)
softmax = _twin(_reduce.softmax)
