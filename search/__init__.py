"""The search: Ray Tune runs chains, and Optuna chooses their settings."""
