"""The Ray connection, its resources, workers and remote cache."""
