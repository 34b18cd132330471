"""Runs code in a new process that has jipu, and imports none of the models."""

import os
import subprocess
import sys
from pathlib import Path

import jipu


def run_python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(jipu.__file__).parents[1])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240
    )


def output_of(folder, code):
    process = run_python(folder, "-c", code)
    assert process.returncode == 0, process.stderr
    return process.stdout
