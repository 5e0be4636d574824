"""Which mesh axes shard which axes of a call, and the array types that follow."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ops._src.core.signature import Arrays, Axes, Labels

MeshAxes = tuple[str, ...]
Assignment = dict[str, MeshAxes]
"""The mesh axes that shard each named axis."""


def by_rank(axes: Axes) -> dict[str, int]:
    """The operands and how many axes they have, from the most, which cost the most to move."""
    ranks = {name: len(own) - own.count(None) for name, own in axes.operands.items()}
    return dict(sorted(ranks.items(), key=lambda item: -item[1]))


def assign(axes: Axes, specs: Mapping[str, PartitionSpec]) -> Assignment:
    """Settles the operands' specs into one assignment, which uses no mesh axis twice.

    The operands with the most axes choose first. Smaller ones have no say over an axis that kernels
    need whole: a sharded weight must not shard the data.
    """
    assignment: Assignment = {}
    taken: set[str] = set()
    ranks = by_rank(axes)
    for name, rank in ranks.items():
        for label, entry in zip(axes.operands[name], specs[name].partitions, strict=False):
            if label is None or label in assignment:
                continue
            if label in axes.whole and rank < max(ranks.values()):
                continue
            if free := tuple(axis for axis in axes_in(entry) if axis not in taken):
                assignment[label] = free
                taken.update(free)
    return assignment


def spec_of(labels: Labels, assignment: Assignment) -> PartitionSpec:
    return PartitionSpec(*(assignment.get(label) if label else None for label in labels))


def axes_of(labels: Iterable[str], assignment: Assignment) -> MeshAxes:
    return tuple(axis for label in labels for axis in assignment.get(label, ()))


def mesh_of(avals: Iterable[ShapedArray]) -> AbstractMesh:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def explicit_assignment(axes: Axes, avals: Mapping[str, ShapedArray]) -> Assignment:
    return assign(axes, {name: aval.sharding.spec for name, aval in avals.items()})


def harmonize(axes: Axes, operands: Arrays) -> Arrays:
    """Makes the operands' types agree, in steps that JAX sees and so can transpose.

    Inside `shard_map`, the cast to varying is what gives a replicated weight its `psum`.
    """
    avals = {name: jax.typeof(operand) for name, operand in operands.items()}
    mesh = mesh_of(avals.values())
    if mesh.empty:
        return operands
    assignment = explicit_assignment(axes, avals)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals.values()))

    def agree(name: str, operand: jax.Array) -> jax.Array:
        has, agreed = avals[name].sharding.spec, spec_of(axes.operands[name], assignment)
        pairs = zip(has.partitions, agreed.partitions, strict=True)
        if has.reduced or has.unreduced or any(a not in (None, b) for a, b in pairs):
            operand = jax.reshard(operand, NamedSharding(mesh, agreed))
        return _vary(operand, varying)

    return {name: agree(name, operand) for name, operand in operands.items()}


def keeping_reduced(function: Callable[[Arrays], Arrays], axes: Axes, operands: Arrays) -> Arrays:
    """Calls `function` so that the gradient of a `reduced` operand stays unreduced.

    Such an operand's mesh axes usually shard the rows, and then each device can make the call by
    itself, in a `shard_map`. Otherwise `harmonize` replicates it, and its gradient is all-reduced.
    """
    avals = {name: jax.typeof(operand) for name, operand in operands.items()}
    mesh = mesh_of(avals.values())
    reduced = frozenset().union(*(aval.sharding.spec.reduced for aval in avals.values()))
    # Beside an automatic axis, JAX can neither broadcast a reduced array nor return the sum.
    if not reduced or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return function(operands)
    assignment = explicit_assignment(axes, avals)
    rows = {
        label: mesh_axes
        for label, mesh_axes in assignment.items()
        if axes.is_separable(label) and not reduced.isdisjoint(mesh_axes)
    }
    manual = axes_of(rows, rows)
    if not manual:
        return function(operands)
    spread = {
        name
        for name, labels in axes.operands.items()
        if avals[name].sharding.spec.reduced >= {*manual} and {*labels}.isdisjoint(rows)
    }

    def placed(name: str, operand: jax.Array) -> jax.Array:
        """JAX takes no reduced operand into a partly manual region. So each device's copy becomes
        a part of one more axis, and the gradient of that broadcast is an unreduced sum."""
        spec = spec_of(axes.operands[name], assignment)
        if name not in spread:
            return jax.reshard(operand, NamedSharding(mesh, spec))
        operand = jax.reshard(operand, NamedSharding(mesh, spec.update(reduced={*manual})))
        shape = (math.prod(mesh.shape[axis] for axis in manual), *operand.shape)
        parts = NamedSharding(mesh, PartitionSpec(manual, *spec))
        return jax.lax.broadcast_in_dim(operand, shape, range(1, len(shape)), out_sharding=parts)

    def local(shards: Arrays) -> Arrays:
        found = function({n: shard[0] if n in spread else shard for n, shard in shards.items()})
        return {n: jax.lax.psum(part, axes_of(axes.reduced(n), rows)) for n, part in found.items()}

    in_specs = {
        name: PartitionSpec(manual) if name in spread else spec_of(labels, rows)
        for name, labels in axes.operands.items()
    }
    out_specs = {name: spec_of(labels, rows) for name, labels in axes.results.items()}
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, axis_names={*manual}
    )
    return mapped({name: placed(name, operand) for name, operand in operands.items()})


def without_reduced(array: jax.Array) -> jax.Array:
    """For arithmetic that JAX refuses on a `reduced` array. Its gradient is then all-reduced."""
    return replicated(array, array.ndim)


def replicated(array: jax.Array, first: int = 0) -> jax.Array:
    """Whole on each device along the axes from `first` on, and not `reduced`."""
    own = jax.typeof(array).sharding
    if not own.spec.reduced and not any(own.spec.partitions[first:]):
        return array
    return jax.reshard(array, NamedSharding(own.mesh, PartitionSpec(*own.spec.partitions[:first])))


def alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """As `vmap` takes them: sharded the same along the first axis, and along no other."""
    avals = [jax.typeof(array) for array in arrays]
    specs = [aval.sharding.spec.partitions for aval in avals]
    first = next((spec[0] for spec in specs if spec[0]), None)
    wanted = NamedSharding(mesh_of(avals), PartitionSpec(first))
    return [
        array if spec[0] == first and not any(spec[1:]) else jax.reshard(array, wanted)
        for array, spec in zip(arrays, specs, strict=True)
    ]


def shards(mesh: Any, entry: Any) -> int:
    """For one entry of a spec."""
    return math.prod(mesh.shape[axis] for axis in axes_in(entry))


def conform(value: jax.Array, aval: ShapedArray) -> jax.Array:
    """Gives a value that broadcasts to `aval` exactly that type."""
    value = jax.lax.convert_element_type(value, aval.dtype)
    if value.shape != aval.shape:
        value = jnp.broadcast_to(value, aval.shape)
    if jax.typeof(value).sharding.spec != aval.sharding.spec:
        mesh = mesh_of([aval, jax.typeof(value)])
        value = jax.reshard(value, NamedSharding(mesh, aval.sharding.spec))
    return _vary(value, aval.manual_axis_type.varying)


def without_explicit_axes(
    function: Callable[[Arrays], Arrays], results: Mapping[str, ShapedArray]
) -> Callable[[Arrays], Arrays]:
    """Leaves the shardings inside plain JAX to XLA, so that it need not spell each one out."""
    mesh = mesh_of(results.values())
    if not mesh.explicit_axes:
        return function
    specs = {name: aval.sharding.spec for name, aval in results.items()}

    def automatic(operands: Arrays) -> Arrays:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(
                operands
            )

    return automatic


def unvarying(aval: ShapedArray) -> ShapedArray:
    """For code that is only lowered. It then need not cast its constants inside `shard_map`."""
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))


def _vary(value: jax.Array, mesh_axes: frozenset[str]) -> jax.Array:
    missing = mesh_axes - jax.typeof(value).manual_axis_type.varying
    return jax.lax.pcast(value, tuple(sorted(missing, key=str)), to="varying")


def axes_in(entry: Any) -> MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
