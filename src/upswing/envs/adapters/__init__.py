"""One adapter for each env API. `ADAPTERS` in `envs/open.py` lists them."""
