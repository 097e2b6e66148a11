"""Trains seeded jobs with and without stepscope, and compares all that a user could notice.

`python -m differential FIRST_SEED LAST_SEED`, in tests/python, prints each job and how it differs.
"""

import json
import subprocess
import sys
from pathlib import Path


def differences(*arguments):
    """Those of each job that has any."""
    command = [sys.executable, "-m", "differential", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    jobs = [json.loads(line) for line in done.stdout.splitlines()]
    assert jobs, done.stderr
    assert done.returncode == any(job["differences"] for job in jobs), done.stderr
    return [job for job in jobs if job["differences"]]
