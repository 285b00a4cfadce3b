"""Code generation for the int8 C export."""
