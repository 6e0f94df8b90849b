"""Collecting rollouts and evaluating policies, on a compiled env or a host env. `backend.py` chooses which."""
