"""Pure functions of points: the front, selection, replicates and effects."""
