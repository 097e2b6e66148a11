import random

import pytest

import stepscope
import tiny
from programs import cli, strict_json


def record(directory, clock, seconds, tokens=100, config=None):
    with stepscope.start(directory, quiet=True, config=config) as run:
        for step_s in seconds:
            with run.step(), run.phase("forward"):
                run.count_tokens(real=tokens)
                clock.sleep(step_s)
    return directory


def noisy(seed, scale=1.0, count=150):
    """Steps that wander together by 3%, scatter by 5%, and now and then stall."""
    noise, level = random.Random(seed), 0.0
    for _ in range(count):
        level = 0.7 * level + noise.gauss(0, 0.02)
        yield scale * (1 + level + noise.gauss(0, 0.05)) * (3 if noise.random() < 0.01 else 1)


def compared(*words):
    result = cli("compare", "--json", *words)
    found = strict_json(result.stdout)
    assert result.returncode == (0 if found["passed"] else 1)
    return found


def test_noise_passes_and_a_slowdown_of_a_tenth_fails(tmp_path, clock):
    passed = failed = covered = 0
    for seed in range(20):
        a = record(tmp_path / f"a{seed}", clock, noisy(f"a{seed}"))
        b = record(tmp_path / f"b{seed}", clock, noisy(f"b{seed}"))
        slow = record(tmp_path / f"c{seed}", clock, noisy(f"c{seed}", 1.1))
        passed += compared(a, b, "--max-slowdown", "5%")["passed"]
        found = compared(a, slow, "--max-slowdown", "5%")
        failed += not found["passed"]
        low, high = found["step_s"]["interval"]
        covered += low < 0.1 < high
    assert min(passed, failed) >= 19
    assert covered >= 17


def test_a_slowdown_shows_through_a_busy_machine(tmp_path, clock):
    def busy(name, scale):
        noise = random.Random(name)
        seconds = (scale + noise.expovariate(0.5) * (noise.random() < 0.4) for _ in range(150))
        return record(tmp_path / name, clock, seconds)

    a = busy("a", 1)
    assert compared(a, busy("b", 1), "--max-slowdown=5%")["passed"]
    found = compared(a, busy("c", 1.1), "--max-slowdown=5%")
    assert (found["step_s"]["significant"], found["passed"]) == (False, False)


def test_warm_up_is_left_out_and_a_periodic_stall_is_not(tmp_path, clock):
    a = record(tmp_path / "a", clock, [1] * 100)
    found = compared(a, record(tmp_path / "b", clock, [60, 5] + [1] * 98), "--max-slowdown=0%")
    assert (found["passed"], found["step_s"]["change"]) == (True, 0)
    found = compared(a, record(tmp_path / "c", clock, [1, 1, 2.5] * 33 + [1]), "--max-slowdown=5%")
    assert (found["passed"], found["phases_s"]["forward"]["change"]) == (False, 0.5)


@pytest.mark.parametrize(
    ("step_s", "sampling_s", "named"),
    [
        (1.2, 9, "Failed: time with sampling +410.0%"),
        (4, 1.5, "Failed: step time +300.0%"),
    ],
)
def test_the_gate_names_the_greater_of_two_losses(tmp_path, clock, step_s, sampling_s, named):
    for name, inside, between in [("a", 1, 1), ("b", step_s, sampling_s)]:
        with stepscope.start(tmp_path / name, quiet=True) as run:
            for _ in range(20):
                with run.step():
                    clock.sleep(inside)
                with run.phase("sampling"):
                    clock.sleep(between)
    result = cli("compare", tmp_path / "a", tmp_path / "b", "--max-slowdown=10%")
    assert result.returncode == 1
    assert named in result.stdout


def test_the_interval_is_yuens(tmp_path, clock):
    a = record(tmp_path / "a", clock, [10] * 7)
    b = record(tmp_path / "b", clock, [1] * 3 + [9, 10, 11, 12, 13, 14, 15, 16, 17, 90])
    # Seven steps leave only four after warm-up.
    assert compared(a, b)["step_s"]["interval"] is None
    a = record(tmp_path / "a", clock, [10] * 20)
    # The middle six average 13.5. Winsorized, the squares sum to 42.5; t(5) at 97.5% is 2.5706.
    reach = 2.5706 * (42.5 / (6 * 5)) ** 0.5 / 13.5
    expected = [1.35 * 2.718281828 ** (sign * reach) - 1 for sign in (-1, 1)]
    assert compared(a, b)["step_s"]["interval"] == pytest.approx(expected, abs=1e-3)


def test_a_larger_batch_is_judged_by_time_per_token(tmp_path, clock):
    a = record(tmp_path / "a", clock, [1] * 20, config={"data": {"rows": 1}, "gone": 1, "lr": 2})
    b = record(tmp_path / "b", clock, [1.6] * 20, 200, {"data": {"rows": 2}, "lr": 2})
    found = compared(a, b, "--max-slowdown", "5%")
    assert found["gates"][0]["change"] == pytest.approx(-0.2)
    assert found["tokens_per_second"]["b"] == pytest.approx(125)
    assert found["config"] == [
        {"key": "data.rows", "a": 1, "b": 2},
        {"key": "gone", "a": 1, "b": None},
    ]
    assert "Failed: time per token +25.0%" in cli("compare", b, a, "--max-slowdown=5%").stdout


def test_memory_growth_is_gated(tmp_path):
    a, b = (
        tiny.summary_of(tmp_path / name, tiny.model(), [tiny.batch(rows=rows)])["memory"]
        for name, rows in (("a", 4), ("b", 8))
    )
    found = compared(tmp_path / "a", tmp_path / "b", "--max-memory-growth", "5%")
    assert not found["passed"]
    assert found["peak_bytes"]["change"] == pytest.approx(b["peak_bytes"] / a["peak_bytes"] - 1)
    assert compared(tmp_path / "b", tmp_path / "a", "--max-memory-growth", "0%")["passed"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--max-slowdown", "0.05"], "such as 5%"),
        (["--max-slowdown", "nan%"], "such as 5%"),
        (["--max-slowdown", "5%"], "train for more steps"),
        (["--max-memory-growth", "5%"], "peak memory of both runs"),
    ],
)
def test_a_gate_that_cannot_be_judged_does_not_pass(tmp_path, clock, words, cause):
    run = record(tmp_path, clock, [1, 1])
    result = cli("compare", run, run, *words)
    assert result.returncode == 2
    assert cause in result.stderr
