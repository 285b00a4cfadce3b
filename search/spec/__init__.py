"""The spec: its schema, parsing, search space, schedule and presets."""
