"""The benchmark that drives the whole pipeline still runs."""

import sys

import pytest

from tests.projects import ROOT, shell


@pytest.mark.slow
def test_killed_runs_end_with_the_files_of_an_unbroken_one(corpora):
    done = shell(sys.executable, "-m", "benchmarks.faults", "--kills", 2, cwd=ROOT, LMSTAGES_VERBOSE="0")
    assert "2 kills" in done.stdout and "output files identical" in done.stdout
