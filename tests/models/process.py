"""One of two processes with two CPU devices each: `python -m tests.models.process PORT NUMBER`."""

import json
import math
import re
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops.models import gpt2

CONFIG = gpt2.Config(positions=16, width=64, layers=2, heads=2)
ROWS, BATCH, QUERIES, POINTS, K = 50304, 8, 16, 4096, 5


def collectives(compiled):
    """The bytes of each kind's results on one device."""
    found = {}
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    for types, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        for bits, shape in re.findall(r"\b[a-z]+?(\d*)\[([\d,]*)\]", types):
            size = math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
            found[kind] = found.get(kind, 0) + size
    return found


def largest_difference(sharded, whole):
    """Over this process's shards."""
    return max(
        float(np.abs(np.asarray(shard.data) - np.asarray(b)[shard.index]).max())
        for a, b in zip(jax.tree.leaves(sharded), jax.tree.leaves(whole), strict=True)
        for shard in a.addressable_shards
    )


def place(array, mesh, *spec):
    array = np.asarray(array)
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def train(mesh):
    def step(parameters, tokens):
        loss, gradients = jax.value_and_grad(gpt2.loss)(parameters, tokens, CONFIG)
        return jax.tree.map(lambda p, g: p - 0.5 * g, parameters, gradients), loss

    def initialize():
        return gpt2.pad_vocabulary(gpt2.initialize(jax.random.key(0, impl="rbg"), CONFIG), ROWS)

    whole, alone = jax.jit(initialize)(), jax.jit(step)
    tokens = np.random.default_rng(0).integers(0, CONFIG.vocab_size, (BATCH, CONFIG.positions))
    shards = {
        name: place(array, mesh, *["vocabulary"] * (name == "wte.weight"))
        for name, array in whole.items()
    }
    own_tokens = place(tokens, mesh, "data")
    placed = jax.tree.map(lambda array: array.sharding, shards)
    compiled = jax.jit(step, out_shardings=(placed, None)).lower(shards, own_tokens).compile()
    losses = []
    for _ in range(3):
        (whole, expected), (shards, loss) = alone(whole, tokens), compiled(shards, own_tokens)
        losses.append((float(loss), float(expected)))
    return {
        "losses": losses,
        "difference": largest_difference(shards, whole),
        "collectives": collectives(compiled),
        "has_kernels": "jax_ops_norm_backward" in compiled.as_text()
        and "jax_ops_matmul_reduce" in compiled.as_text(),
        "parameters": sum(array.size for array in whole.values()),
    }


def search(mesh):
    queries, points = np.split(
        np.random.default_rng(1).normal(size=(QUERIES + POINTS, 24)), [QUERIES]
    )
    arrays = place(queries, mesh), place(points, mesh, mesh.axis_names)
    nearest = jax.jit(lambda queries, points: jax_ops.nearest_neighbors(queries, points, K))
    compiled = nearest.lower(*arrays).compile()
    return {
        "difference": largest_difference(compiled(*arrays), nearest(queries, points)),
        "collectives": collectives(compiled),
        "has_kernels": "jax_ops_matmul_reduce" in compiled.as_text(),
    }


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    # The vocabulary's axis crosses the processes.
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("vocabulary", "data"))
    print(json.dumps({"train": train(mesh), "search": search(mesh)}))
