"""Penalty PPO with replay, and the parts that it alone uses."""
