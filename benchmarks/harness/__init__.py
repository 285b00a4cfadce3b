"""The workloads, the peer and the measuring code that the benchmarks share."""
