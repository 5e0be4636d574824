"""Block pointers' offsets, derivatives, memory, sharding and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops import block_ptr
from tests.blocks.test_cases import ALL, scattered
from tests.contract.operations import gradient
from tests.contract.test_sharding import collectives, every_mesh, make_mesh, place
from tests.support import F32, F64, assert_same, assert_same_bits, compile_with, normal, run_with

X = np.arange(30.0).reshape(5, 6)


def test_repr():
    assert (
        repr(block_ptr(X, (2, 3), (1, -1)))
        == "BlockPtr(float64[5, 6], offsets=(1, -1), block_shape=(2, 3))"
    )
    many = block_ptr(X, 4, np.zeros((7, 1), np.int32), shape=(9,), strides=(2,))
    assert (
        repr(many) == "BlockPtr(float64[5, 6], offsets=int32[7, 1], block_shape=(4,), "
        "shape=(9,), strides=(2,))"
    )


@pytest.mark.parametrize("x64", [False, True])
def test_advancing_never_wraps(x64):
    with jax.enable_x64(x64):
        for start, delta in [
            (2**31 - 1, 2**31 - 1),
            (-(2**31), -(2**31)),
            (0, 2**32),
            (2**32, 0),
            (2**63 - 1, 2**63 - 1),
            (0, np.int64(2**32)),
        ]:
            assert not block_ptr(X + 1, (3, 3), start).advance(delta).advance(2).load().any()
        assert block_ptr(X, (1, 1), 2**30).advance((1 - 2**30, 2 - 2**30)).load() == 8


@pytest.mark.parametrize(
    "view", [{}, {"shape": (9, 6), "strides": (3, 1)}], ids=["dense", "overlapping"]
)
def test_gradients(view):
    rng, offsets = np.random.default_rng(0), scattered(40, (5, 6), (2, 3))
    point = normal(rng, (5, 6), F64), normal(rng, (40, 2, 3), F64), 0.5

    def of(module):
        def call(x, blocks, fill):
            ptr = module.block_ptr(x, (2, 3), offsets, **view)
            return (
                ptr.load(fill),
                ptr.add(blocks).array,
                module.block_ptr(x, (2, 3), offsets).store(blocks).array,
            )

        return gradient(call)

    assert_same(run_with(ALL, of(jax_ops), *point), jax.jit(of(jax_ops.reference))(*point))


def test_only_the_last_writer_has_a_gradient():
    def total(x, blocks):
        return block_ptr(x, 2, [[0], [1]]).store(blocks).array.sum()

    d_x, d_blocks = jax.grad(total, (0, 1))(np.zeros(4), np.zeros((2, 2)))
    assert (d_x.tolist(), d_blocks.tolist()) == ([0, 0, 0, 1], [[1, 0], [1, 1]])


def test_overlapping_sums_have_the_same_bits_in_every_run():
    offsets, blocks = (
        scattered(900, (40, 40), (8, 8)),
        normal(np.random.default_rng(0), (900, 8, 8)),
    )
    compiled = compile_with(
        ALL[2:], lambda b: block_ptr(jnp.zeros((40, 40), F32), (8, 8), offsets).add(b).array, blocks
    )
    for _ in range(3):
        assert_same_bits(compiled(blocks), compiled(blocks))


def test_vmap_over_each_argument():
    offsets = scattered(3, (5, 6), (2, 3))
    batched = np.stack([X, -X, 2 * X]), offsets, np.arange(3.0)

    for in_axes in [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)]:

        def of(module, in_axes=in_axes):
            def call(x, offsets, value):
                ptr = module.block_ptr(x, (2, 3), offsets)
                return ptr.load(value), ptr.store(value).array, ptr.add(value).array

            x, at, value = (
                a[0] if axis is None else a for a, axis in zip(batched, in_axes, strict=True)
            )
            mapped = jax.vmap(call, in_axes)
            return jax.jit(
                lambda x, v: (mapped(x, at, v), gradient(lambda x, v: mapped(x, at, v))(x, v))
            )(x, value)

        assert_same(of(jax_ops), of(jax_ops.reference))


@pytest.mark.host
def test_a_batch_of_windows_copies_no_array():
    def step(x, offsets):
        return jax.grad(
            lambda x: jnp.sin(jax.vmap(lambda o: block_ptr(x, (4, 4), o).load())(offsets)).sum()
        )(x)

    compiled = compile_with(
        ALL[::2], step, jax.ShapeDtypeStruct((1024, 1024), F32), np.zeros((500, 2), np.int32)
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loop_updates_in_place(dtype):
    def loop(x):
        def step(i, ptr):
            return ptr.store(ptr.load() + 1).add(i.astype(dtype)).advance((1, 0))

        return jax.lax.fori_loop(np.int32(0), np.int32(4), step, block_ptr(x, (1, 8))).array

    x = jnp.zeros((1024, 512), dtype)
    compiled = jax.jit(loop, donate_argnums=0).lower(x).compile()
    assert "jax_ops_block_store" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 8
    assert compiled(x)[:5, 7].tolist() == [1, 2, 3, 4, 0]


@every_mesh
def test_sharded_windows(kinds):
    mesh, offsets = make_mesh(kinds), scattered(8, (5, 6), (2, 3))

    def loaded(module, x, offsets):
        return module.block_ptr(x, (2, 3), offsets).load()

    def step(module):
        def stored(x, offsets):
            return (
                module.block_ptr(x, (2, 3), offsets).store(2 * loaded(module, x, offsets + 1)).array
            )

        return [
            lambda x, o, f=f: (f(x, o), gradient(lambda x: f(x, o))(x))
            for f in (lambda *a: loaded(module, *a), stored)
        ]

    with jax.set_mesh(mesh):
        placed = place([X, offsets], mesh, [P(), P("a")])
        compiled = [jax.jit(f).lower(*placed).compile() for f in step(jax_ops)]
    assert collectives(compiled[0]) == {"all-reduce"}
    assert_same(
        [f(*placed) for f in compiled], [jax.jit(f)(X, offsets) for f in step(jax_ops.reference)]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: block_ptr(X, (2, 2), (0.5, 1)), "pass integers"),
        (lambda: block_ptr(X, (2, 2), (0, 1, 2)), r"an array \(..., 2\)"),
        (lambda: block_ptr(X, 2), "pass 2 numbers"),
        (lambda: block_ptr(X, (2, -1)), "not negative"),
        (lambda: block_ptr(X, 2, shape=(16,), strides=(2,)), "reaches element 30"),
        (lambda: block_ptr(X, 2, strides=(2,)), "pass shape too"),
        (lambda: block_ptr(X, (2, 2), shape=(3, 3), strides=(2, 1)).store(0), "overlaps itself"),
        (lambda: block_ptr(X, (2, 2)).add(np.ones(3)), "blocks has shape"),
        (lambda: block_ptr(X.astype(int), (2, 2)).load(np.nan), "of the array's kind"),
        (
            lambda: block_ptr(X, (2, 2), np.zeros((3, 2), int)).advance(np.ones((4, 2), int)),
            "broadcast",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_offset_beyond_its_dtype_never_comes_back_inside():
    ptr = block_ptr(jnp.arange(1, 6), 3)
    assert ptr.move_to(2**40).advance(-(2**35)).load().tolist() == [0, 0, 0]
    assert ptr.advance(2**32).advance(-(2**31) + 1).load().tolist() == [0, 0, 0]


def test_integers_need_only_fit_the_array():
    ptr = block_ptr(np.uint32([1, 2]), 2, -1)
    with jax.enable_x64(False):
        assert ptr.load(fill=2**32 - 1).tolist() == [2**32 - 1, 1]
        assert ptr.store(2**32 - 1).array.tolist() == [2**32 - 1, 2]
    with pytest.raises(ValueError, match="fill is 4294967296; pass a value of uint32"):
        ptr.load(fill=2**32)


def test_traced_sizes_and_ragged_offsets_are_named():
    with pytest.raises(TypeError, match="block_shape"):
        jax.jit(block_ptr)(jnp.ones(4), 2)
    with pytest.raises(ValueError, match="offsets has parts of shapes"):
        block_ptr(jnp.ones((3, 3)), (2, 2), (np.arange(3), 0))
