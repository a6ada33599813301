"""What both the tests and the benchmarks run on: meters, a simulated card, the peers and a server."""
