"""`to_jax` and the callable that it returns."""
