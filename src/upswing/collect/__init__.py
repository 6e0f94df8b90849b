"""The compiled and the host collector."""
