"""Encoders, heads, critics and the policy."""
