"""The benchmarks, which no other check executes, still import."""

import importlib

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/[a-z]*.py")))
def test_benchmark_imports_and_has_a_description(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
