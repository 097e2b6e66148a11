"""The limits of docs/format.md: up to each all is kept, and past it the answer is clear."""

import functools

import pytest

import stepscope
from programs import cli, gaps_of, shown


def nested(levels):
    return functools.reduce(lambda inner, _: {"a": inner}, range(levels), 1)


def test_series_past_the_limit_are_left_out_with_one_warning(tmp_path, capfd):
    with stepscope.start(tmp_path, quiet=True) as run:
        run.log({f"s{i}": i for i in range(100_010)})
        run.log({"s7": 8, "another": 1})
    (warning,) = capfd.readouterr().err.splitlines()
    assert "at most 100000 series" in warning
    recorded = stepscope.load(tmp_path)
    assert recorded.series_names() == [f"s{i}" for i in range(100_000)]
    assert list(recorded.series("s7")[1]) == [7, 8]


def test_a_name_is_limited_in_bytes_and_the_warning_cuts_no_character(tmp_path, capfd):
    with stepscope.start(tmp_path, quiet=True) as run:
        run.log({"x" + "損" * 341: 1, "xx" + "損" * 341: 2})
    assert "損' is left out" in capfd.readouterr().err
    assert stepscope.load(tmp_path).series_names() == ["x" + "損" * 341]
    assert "1 to 1024 bytes" in gaps_of(shown(tmp_path))["log.names"]


def test_a_config_at_the_limits_is_kept(tmp_path):
    config = {"deep": nested(63), "labels": {f"label {i}": i for i in range(50_000)}}
    stepscope.start(tmp_path, config=config, quiet=True).close()
    assert shown(tmp_path)["config"] == config
    assert cli("compare", tmp_path, tmp_path).returncode == 0


def test_an_integer_of_any_length_keeps_its_digits(tmp_path):
    stepscope.start(
        tmp_path, config={"a": 2**64 - 1, "b": 2**127, "c": 10**400}, quiet=True
    ).close()
    assert shown(tmp_path)["config"] == {"a": 2**64 - 1, "b": str(2**127), "c": str(10**400)}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nested(65), "64 levels"),
        (lambda: {"text": "é" * 2**21}, "over 4 MiB"),
        # Forty lists that unfold to a trillion items.
        (lambda: {"a": functools.reduce(lambda a, _: [a, a], range(40), "x" * 999)}, "over 4 MiB"),
    ],
)
def test_a_config_past_them_is_refused_before_anything_is_written(tmp_path, make, cause):
    with pytest.raises(ValueError, match=cause):
        stepscope.start(tmp_path, config=make())
    assert not list(tmp_path.iterdir())
