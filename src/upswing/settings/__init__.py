"""Every setting with its default, range and help. Free of JAX, so that `--help` is quick."""
