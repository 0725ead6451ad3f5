"""Workarounds that depend on the internals of other libraries, in one module per library.

Import the modules individually, so that `--help` loads neither torch nor numba. Each workaround has
a test in `tests/test_workarounds.py` that fails when the library's internals change.
"""
