"""Every model meets every action, at a random step, with interrupts at random lines."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

from differential import differences
from differential.actions import ACTIONS
from differential.models import MODELS

WORKERS = os.cpu_count()


def test_every_job_is_the_same_with_and_without_stepscope():
    share = math.ceil(len(MODELS) * len(ACTIONS) / WORKERS)
    with ThreadPoolExecutor(WORKERS) as pool:
        parts = pool.map(lambda n: differences(n * share, (n + 1) * share - 1), range(WORKERS))
        assert [job for part in parts for job in part] == []
