"""Sparse convolutions for training on a CPU."""
