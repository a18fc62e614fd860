"""The scheduler of replies, priced on the stand-in. The figures are modelled, and so do not depend on the machine."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.compiler
def test_replies_take_the_modelled_hours():
    command = [sys.executable, "-m", "bench.fullsize_replies", "8b", "hybrid", "hybrid-unjoined"]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout
    hours = {case: float(figure) for case, figure in re.findall(r"^(\S+): ([\d.]+) h", output, re.MULTILINE)}
    assert hours["8b"] <= 2.2
    assert hours["hybrid"] < hours["hybrid-unjoined"] / 2
