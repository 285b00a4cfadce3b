"""TensorBoard's event files and its server."""
