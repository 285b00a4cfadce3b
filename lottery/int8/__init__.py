"""The int8 network that the C export runs: its memory plan, its size and its exact arithmetic."""
