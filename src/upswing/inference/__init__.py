"""Using a trained policy: evaluating it, watching it and exporting it."""
