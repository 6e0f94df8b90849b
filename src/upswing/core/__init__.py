"""Spaces, the rollout, errors and other things that every layer shares."""
