"""The built-in JAX envs."""
