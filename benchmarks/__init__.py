"""The benchmark suite. docs/performance.md describes it."""
