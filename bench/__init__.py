"""fastdl's benchmarks: one folder per topic, and the shared harness. See docs/benchmarks.md."""
