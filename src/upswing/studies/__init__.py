"""Many runs at once: studies, tuning, and the executors that run them."""
