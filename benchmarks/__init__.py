"""Times pallas_conv beside XLA. docs/benchmarks.md gives the commands and the method."""
