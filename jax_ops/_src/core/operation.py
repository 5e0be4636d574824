"""The frame of every primitive: from a signature to a JAX operation."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe
from jax.sharding import NamedSharding

from jax_ops._src.core import lowering, sharding
from jax_ops._src.core.partitioning import Shard
from jax_ops._src.core.signature import Arrays, Shaped, Signature

Names = tuple[str, ...]
Rule = Callable[..., Any]


class Operation[Options: Hashable]:
    """A primitive whose operands and results have names, and are all optional.

    Args:
      name: of the primitive, after `jax_ops_`.
      signature: the operands and results for given options.
      plain: the definition in plain JAX, of the named results or more.
      kernel: makes one device's results from its operands, through `native.call`.
      steps: makes the results from other operations, whose derivatives then serve.

    Derivatives are otherwise those of `plain`, until `derivatives.define` or `use_rules` gives it
    its own.
    """

    def __init__(
        self,
        name: str,
        signature: Callable[[Options], Signature],
        plain: Callable[[Arrays, Names, Options], Arrays],
        kernel: Callable[[Arrays, Mapping[str, Shaped], Options, Shard], Arrays] | None = None,
        steps: Callable[[Arrays, Options], Arrays] | None = None,
    ) -> None:
        self.name = name
        self.signature = functools.lru_cache(maxsize=256)(signature)
        self.definition = plain
        self._kernel = kernel
        self._steps = steps
        self.primitive = primitive = Primitive(f"jax_ops_{name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        self.use_rules(jvp=self._jvp, transpose=self.plain_transpose, batch=self._batch)
        pe.dce_rules[primitive] = self._drop_unused
        mlir.register_lowering(primitive, functools.partial(self._lower, on_host=False))
        # JAX also takes this rule for what `compute_on` sends from another platform to the host.
        mlir.register_lowering(primitive, functools.partial(self._lower, on_host=True), "cpu")

    def use_rules(
        self, *, jvp: Rule | None = None, transpose: Rule | None = None, batch: Rule | None = None
    ) -> None:
        """Each takes JAX's arguments for such a rule, and `operands`, `results` and `options`."""
        if jvp:
            ad.primitive_jvps[self.primitive] = jvp
        if transpose:
            ad.primitive_transposes[self.primitive] = transpose
        if batch:
            batching.fancy_primitive_batchers[self.primitive] = batch

    def __call__(self, operands: Arrays, results: Iterable[str], options: Options) -> Arrays:
        return self._by_batch(self._bind, operands, tuple(results), options)

    def plain(self, operands: Arrays, results: Iterable[str], options: Options) -> Arrays:
        """The same call, with the same result types, in plain JAX."""
        return self._by_batch(self._define, operands, tuple(results), options)

    def _by_batch(
        self,
        call: Callable[[Arrays, Names, Options], Arrays],
        operands: Arrays,
        results: Names,
        options: Options,
    ) -> Arrays:
        signature = self.signature(options)

        def harmonized(group: Names, arrays: Arrays) -> Arrays:
            arrays = {name: arrays[name] for name in signature.operands if name in arrays}
            return call(sharding.harmonize(signature.axes(arrays, group), arrays), group, options)

        values: Arrays = {}
        for group in map(tuple, signature.by_batch(operands, results)):
            needed = signature.reads(group) & operands.keys()
            own = {name: operands[name] for name in signature.operands if name in needed}
            function = functools.partial(harmonized, group)
            values |= sharding.keeping_reduced(function, signature.axes(own, group), own)
        return {name: values[name] for name in results}

    def _bind(self, operands: Arrays, results: Names, options: Options) -> Arrays:
        values = self.primitive.bind(
            *operands.values(), operands=tuple(operands), results=results, options=options
        )
        return dict(zip(results, values, strict=True))

    def _define(self, operands: Arrays, results: Names, options: Options) -> Arrays:
        avals = {name: jax.typeof(operand) for name, operand in operands.items()}
        types = self._result_types(avals, results, options)

        def compute(operands: Arrays) -> Arrays:
            values = self.definition(operands, results, options)
            return {name: jnp.broadcast_to(values[name], types[name].shape) for name in results}

        values = sharding.without_explicit_axes(compute, types)(operands)
        return {name: sharding.conform(values[name], aval) for name, aval in types.items()}

    def _result_types(
        self, avals: Mapping[str, ShapedArray], results: Names, options: Options
    ) -> dict[str, ShapedArray]:
        signature = self.signature(options)
        axes = signature.axes(avals, results)
        mesh = sharding.mesh_of(avals.values())
        assignment = sharding.explicit_assignment(axes, avals)
        first = next(iter(avals.values()))
        return {
            name: first.update(
                shape=axes.shape(name),
                dtype=signature.results[name].dtype,
                weak_type=False,
                sharding=NamedSharding(mesh, sharding.spec_of(labels, assignment)),
            )
            for name, labels in axes.results.items()
        }

    def _abstract_eval(
        self, *avals: ShapedArray, operands: Names, results: Names, options: Options
    ) -> list[ShapedArray]:
        named = dict(zip(operands, avals, strict=True))
        return list(self._result_types(named, results, options).values())

    def _jvp(
        self,
        primals: Sequence[jax.Array],
        tangents: Sequence[Any],
        *,
        operands: Names,
        results: Names,
        options: Options,
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        named = dict(zip(operands, primals, strict=True))
        moving = nonzero(operands, tangents)

        def function(moved: Arrays) -> list[jax.Array]:
            if self._steps is None:
                return list(self.plain(named | moved, results, options).values())
            values = self._steps(named | moved, options)
            types = self._result_types(
                {n: jax.typeof(a) for n, a in named.items()}, results, options
            )
            return [sharding.conform(values[name], types[name]) for name in results]

        return jax.jvp(function, ({name: named[name] for name in moving},), (moving,))

    def plain_transpose(
        self,
        cotangents: Sequence[Any],
        *arrays: Any,
        operands: Names,
        results: Names,
        options: Options,
    ) -> list[jax.Array | None]:
        """For `jax.linear_transpose`, and the solvers that apply it to a gradient."""
        named = dict(zip(operands, arrays, strict=True))
        linear = {name: a.aval for name, a in named.items() if ad.is_undefined_primal(a)}
        given = nonzero(results, cotangents)
        transposed = jax.linear_transpose(
            lambda moved: self.plain(named | moved, given, options), linear
        )
        found: Arrays = transposed(given)[0] if given else {}
        return [found.get(name) for name in operands]

    def _batch(
        self,
        axis_data: Any,
        arrays: Sequence[jax.Array],
        dims: Sequence[int | None],
        *,
        operands: Names,
        results: Names,
        options: Options,
    ) -> tuple[list[jax.Array], list[int | None]]:
        """The batch is one more leading axis, of size 1 in the operands that it shares."""
        named = dict(zip(operands, arrays, strict=True))
        mapped = {name: dim for name, dim in zip(operands, dims, strict=True) if dim is not None}
        reads = self.signature(options).reads
        batched = [name for name in results if reads([name]) & mapped.keys()]
        values: Arrays = {}
        if shared := [name for name in results if name not in batched]:
            values |= self(named, shared, options)
        if batched:
            in_front = {
                name: jnp.moveaxis(array, mapped[name], 0) if name in mapped else array[None]
                for name, array in named.items()
            }
            values |= self(in_front, batched, options)
        return [values[name] for name in results], [0 if n in batched else None for n in results]

    def _drop_unused(self, used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        eqn: JaxprEqn = rest[-1]  # JAX 0.12 passes one more argument before it.
        operands, results = eqn.params["operands"], _keep(eqn.params["results"], used)
        if not results:
            return [False] * len(operands), None
        reads = self.signature(eqn.params["options"]).reads(results)
        needed = [name in reads for name in operands]
        return needed, eqn.replace(
            invars=list(_keep(eqn.invars, needed)),
            outvars=list(_keep(eqn.outvars, used)),
            params=eqn.params | {"operands": _keep(operands, needed), "results": results},
        )

    def _lower(
        self,
        ctx: mlir.LoweringRuleContext,
        *values: Any,
        on_host: bool,
        operands: Names,
        results: Names,
        options: Options,
    ) -> Any:
        types = dict(zip(operands, lowering.operand_types(ctx), strict=True))
        axes = self.signature(options).axes(types, results)
        kernel, platform = self._kernel, lowering.platform_of(ctx, on_host)

        def plain(arrays: Arrays) -> Arrays:
            return self.plain(arrays, results, options)

        def local(
            arrays: Arrays, wanted: Mapping[str, Shaped], split: sharding.Assignment
        ) -> Arrays:
            assert kernel and platform
            return kernel(arrays, wanted, options, Shard(split, axes.sizes, platform))

        identity = repr((self.name, operands, results, options))
        chosen = local if kernel and platform else None
        return lowering.lower(ctx, values, axes, plain, chosen, identity)


def nonzero(names: Iterable[str], tangents: Iterable[Any]) -> Arrays:
    pairs = zip(names, tangents, strict=True)
    return {name: tangent for name, tangent in pairs if not isinstance(tangent, ad.Zero)}


def _keep(items: Iterable[Any], flags: Iterable[bool]) -> tuple[Any, ...]:
    return tuple(item for item, flag in zip(items, flags, strict=True) if flag)
