"""Training and running a MobileNetV3 with fixed batch norms on a CPU, by sparse kernels."""
