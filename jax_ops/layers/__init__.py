"""Norm layers for `flax.nnx`, `flax.linen` and `equinox`. Each module imports only its own."""
