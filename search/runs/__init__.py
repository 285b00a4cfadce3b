"""The run directory: its store, journal, status and lock."""
