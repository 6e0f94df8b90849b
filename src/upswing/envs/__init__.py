"""Built-in JAX tasks, and adapters that turn every outside convention into one."""
