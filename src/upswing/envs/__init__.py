"""Opening an env of any API, and stepping it through one interface. `open.py` is the place to start."""
