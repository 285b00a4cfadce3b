"""Selecting each trial's settings with Optuna."""
