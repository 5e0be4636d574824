"""Any mixture of batched operands, used results and wanted derivatives, in the types that reach the
tuned kernels. The judge works in float64 on one member at a time, with every result."""

import functools
import zlib
from typing import NamedTuple

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np

from tests.contract import judge
from tests.contract.operations import every_operation
from tests.support import BF16, F32, F64, kernels_in, normal, wide

MEMBERS = 3
TOLERANCE = {BF16: 3e-2, F32: 3e-5, F64: judge.ACCURACY}
ORDERS = ["grad(vmap)", "vmap(grad)", "jvp(vmap)", "vmap(jvp)"]


class Mixture(NamedTuple):
    order: str
    dtype: np.dtype
    size: int
    in_axes: tuple
    moving: tuple
    """The arrays whose derivatives are asked for."""
    used: tuple
    """The results that the program goes on with."""
    is_summed: bool
    """Whether they are only summed, so that a gradient needs none of their values."""


def mixtures(op):
    def some_of(count):
        return st.sets(st.integers(0, count - 1), min_size=1).map(sorted).map(tuple)

    count, results = len(op.arrays()), len(jax.tree.leaves(jax.eval_shape(op.ours, *op.arrays())))
    in_axes = st.tuples(*[st.sampled_from([None, 0, None, -1])] * count)
    return st.builds(
        Mixture,
        order=st.sampled_from(ORDERS[:1] + ORDERS),
        dtype=st.sampled_from([F32, BF16, F64]),
        size=st.sampled_from([64, 37]),
        in_axes=in_axes.filter(lambda axes: {*axes} != {None}),
        moving=some_of(count),
        used=some_of(results),
        is_summed=st.sampled_from([True, False]),
    )


def _values(op, *arrays):
    return jax.tree.leaves(op.reference(*arrays))


def _pullback(op, arrays, cotangents):
    return jax.vjp(functools.partial(_values, op), *arrays)[1](cotangents)


exact_values, exact_pullback = (jax.jit(f, static_argnums=0) for f in (_values, _pullback))


def draw(op, mixture, seed):
    """Each member's arrays, and the same as `vmap` takes them."""
    members = [op.arrays((3, 4), mixture.size, mixture.dtype, seed + m) for m in range(MEMBERS)]
    members = [
        [members[0][i] if axis is None else own[i] for i, axis in enumerate(mixture.in_axes)]
        for own in members
    ]
    return members, [
        members[0][i] if axis is None else np.stack([own[i] for own in members], axis)
        for i, axis in enumerate(mixture.in_axes)
    ]


def stacked(members):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def used_results(op, mixture):
    return lambda *arrays: [jax.tree.leaves(op.ours(*arrays))[i] for i in mixture.used]


def of_moving(function, arrays, mixture):
    def moved(*own):
        changes = dict(zip(mixture.moving, own, strict=True))
        return function(*(changes.get(i, array) for i, array in enumerate(arrays)))

    return moved, [arrays[i] for i in mixture.moving]


def check_tangents(op, mixture):
    (members, arrays), (changes, tangents) = draw(op, mixture, 0), draw(op, mixture, 10)
    in_axes, function = mixture.in_axes, used_results(op, mixture)

    def pushforward(function, arrays, tangents):
        moved, own = of_moving(function, arrays, mixture)
        return jax.jvp(moved, own, [tangents[i] for i in mixture.moving])

    if mixture.order == "jvp(vmap)":
        program = functools.partial(pushforward, jax.vmap(function, in_axes))
    else:
        program = jax.vmap(functools.partial(pushforward, function), (list(in_axes),) * 2)
    compiled = jax.jit(program).lower(arrays, tangents).compile()
    assert {*op.forward} <= {*kernels_in(compiled)}

    def exact(member, change):
        values = functools.partial(exact_values, op)
        directions = [d if i in mixture.moving else None for i, d in enumerate(change)]
        found = values(*map(wide, member)), judge.slope(values, member, directions)
        return [[leaves[i] for i in mixture.used] for leaves in found]

    expected = stacked(map(exact, members, changes))
    judge.assert_close(compiled(arrays, tangents), expected, TOLERANCE[mixture.dtype])


def check_gradients(op, mixture):
    members, arrays = draw(op, mixture, 0)
    in_axes, function = mixture.in_axes, used_results(op, mixture)
    rng, types = np.random.default_rng(1), jax.eval_shape(op.ours, *members[0])
    random = [normal(rng, (MEMBERS, *t.shape), BF16) for t in jax.tree.leaves(types)]
    weights = [np.ones_like(w) for w in random] if mixture.is_summed else random

    def gradients(function, arrays, weights):
        def total(*arrays):
            pairs = zip(function(*arrays), weights, strict=True)
            return sum(jnp.sum(r if mixture.is_summed else r * w.astype(r.dtype)) for r, w in pairs)

        moved, own = of_moving(total, arrays, mixture)
        return jax.grad(moved, range(len(own)))(*own)

    if mixture.order == "grad(vmap)":
        program = functools.partial(gradients, jax.vmap(function, in_axes))
    else:
        program = jax.vmap(functools.partial(gradients, function), (list(in_axes), 0))
    found = jax.jit(program)(arrays, [weights[i] for i in mixture.used])
    assert {gradient.dtype for gradient in found} == {mixture.dtype}

    def exact(weights):
        def of_member(m):
            cotangents = [wide(w[m]) * (i in mixture.used) for i, w in enumerate(weights)]
            return exact_pullback(op, [*map(wide, members[m])], cotangents)

        def joined(each, axis):
            if mixture.order == "vmap(grad)":
                return each
            return each.sum(0) if axis is None else np.moveaxis(each, 0, axis)

        each = stacked(map(of_member, range(MEMBERS)))
        return [joined(each[i], in_axes[i]) for i in mixture.moving]

    # Under a plain sum a gradient's terms may cancel, so random weights give their size.
    judge.assert_close(found, exact(weights), TOLERANCE[mixture.dtype], exact(random))


@every_operation
def test_any_mixture(op, pytestconfig):
    @hypothesis.seed(zlib.crc32(f"{op.name}{pytestconfig.getoption('seed')}".encode()))
    @hypothesis.settings(max_examples=16 if pytestconfig.getoption("every_combination") else 8)
    @hypothesis.given(mixtures(op))
    def check(mixture):
        (check_tangents if "jvp" in mixture.order else check_gradients)(op, mixture)

    check()
