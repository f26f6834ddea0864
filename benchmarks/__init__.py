"""Measures ptxexpr beside other libraries. docs/performance.md describes the suite.

To measure another revision with these scenarios, put its package ahead of the checkout. Without
`-P`, Python looks in the current folder first. `accuracy` names internals, so it may not run.

    mkdir -p build/old && git archive REVISION ptxexpr | tar -x -C build/old
    PYTHONPATH=build/old:. python -P -m benchmarks small_calls --out build/old.json
"""
