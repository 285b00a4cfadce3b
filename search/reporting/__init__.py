"""Terminal output, plots and TensorBoard."""
