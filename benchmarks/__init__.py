"""Benchmarks of the service against baseline implementations. See docs/performance.md."""
