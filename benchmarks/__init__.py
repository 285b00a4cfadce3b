"""The benchmarks of docs/results.md. The peer is a plain Ray Tune script of the method."""
