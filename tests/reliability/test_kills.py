"""A thousand kills for each kind of ring. docs/reliability.md has the figures."""

import random

import pytest

from kills import kill_once

KILLS = 1000


@pytest.mark.parametrize(("ring", "most_lost_s"), [("mapped", 0), ("memory", 0.1)])
def test_a_thousand_kills(tmp_path, ring, most_lost_s):
    generator = random.Random(ring)
    losses = [kill_once(tmp_path / "run", ring, generator) for _ in range(KILLS)]
    logging = sum(loss.returned > 0 for loss in losses)
    worst_s = max(loss.seconds for loss in losses)
    print(
        f"\n{ring} ring: {KILLS:,} kills, {logging:,} after the first call; "
        f"{sum(loss.calls for loss in losses):,} of {sum(loss.returned for loss in losses):,} "
        f"calls lost, at worst {worst_s * 1000:.0f} ms of them"
    )
    assert logging > KILLS / 3
    assert worst_s <= most_lost_s
    assert ring == "memory" or not any(loss.calls for loss in losses)
