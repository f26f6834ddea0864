"""Measures ptxexpr beside other libraries. docs/performance.md describes the suite."""
