"""Export to C: the traced graph becomes layers, a memory layout, and then source files."""
