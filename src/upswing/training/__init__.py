"""Configuration, the training loop and evaluation."""
