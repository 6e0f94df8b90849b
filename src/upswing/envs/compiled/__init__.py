"""JAX envs, which are traced into compiled programs."""
