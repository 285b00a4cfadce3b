"""Finds the images that repeat others, and those that must share a split."""
