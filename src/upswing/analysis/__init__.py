"""Plots and reports. Needs no JAX."""
