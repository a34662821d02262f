import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory needs Linux.")
def test_no_parser_crashes_hangs_fills_the_memory_or_changes_data_silently():
    command = [sys.executable, "-m", "tests.fuzz.run", "--cases", "100"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout and ": 0 accepted, 0 refused" not in done.stdout
