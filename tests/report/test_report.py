"""The report, as headless Chromium renders it."""

import math

import pytest
import torch
from browser import Browser

import stepscope
import tiny
from programs import cli
from stepscope._options import Options
from stepscope._recording import RecordingRun

MARKUP = "\"'><script>alert(1)<\\script><img src=x onerror=alert(1)>&amp;"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    opened = Browser(tmp_path_factory.mktemp("profile"))
    yield opened
    opened.close()


def problems(browser):
    browser.evaluate("0")  # Collects the events so far.
    requests = [seen["request"]["url"] for seen in browser.seen("Network.requestWillBeSent")]
    return [url for url in requests[1:] if not url.startswith("data:")] + browser.seen(
        "Log.entryAdded",
        "Runtime.consoleAPICalled",
        "Runtime.exceptionThrown",
        "Page.javascriptDialogOpening",
    )


def show(browser, directory, width=1200):
    page = directory / "report.html"
    assert cli("report", directory, "-o", page).returncode == 0
    browser.open(page, width)
    assert problems(browser) == []
    return browser.evaluate("document.body.textContent")


def test_the_checks_notice_a_request_and_an_error(browser, tmp_path):
    page = tmp_path / "bad.html"
    page.write_text('<img src="missing.png"><script>console.error("no")</script>')
    browser.open(page)
    found = str(problems(browser))
    assert "missing.png" in found
    assert "'value': 'no'" in found


def test_a_real_run_has_every_section_and_a_treemap_to_scale(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        network = tiny.model()
        optimizer = torch.optim.AdamW(network.parameters())
        with RecordingRun(tmp_path, Options(quiet=True), config={"lr": 1}, run_id="job") as run:
            run.watch(network, optimizer)
            for _ in range(8):
                run.log({"loss": tiny.train_step(network, optimizer, tiny.batch())})
    text = show(browser, tmp_path)
    titles = browser.evaluate("[...document.querySelectorAll('h2')].map(e => e.textContent)")
    assert titles[:6] == ["Time", "Memory", "Ranks", "Metrics", "System", "Configuration"]
    assert browser.evaluate("document.querySelector('section').id") == "verdict"
    for title in ("Phases of each step", "Tokens per second", "Peak of each step", "Within step 5"):
        assert title in text

    tiles = browser.evaluate(
        """[...document.querySelectorAll('.treemap div')].map(tile => [
            tile.title.split(',')[0], ...[tile, tile.parentNode].map(e => {
                const box = e.getBoundingClientRect(); return box.width * box.height})])"""
    )
    memory = stepscope.load(tmp_path).summary()["memory"]
    for category, size in memory["at_peak_bytes"].items():
        share = sum(area / whole for name, area, whole in tiles if name == category)
        assert share == pytest.approx(size / memory["peak_bytes"], abs=0.005)

    show(browser, tmp_path, width=400)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 400


def test_markup_in_any_name_stays_text(browser, tmp_path):
    network = type(MARKUP, (torch.nn.Sequential,), {})()
    network.add_module(MARKUP, torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(network.parameters())
    config = {MARKUP: {MARKUP: MARKUP}}
    run = RecordingRun(tmp_path, Options((1,), quiet=True), config=config, run_id=MARKUP)
    run.watch(network, optimizer)
    for value in (1, math.nan, 2):
        network(torch.ones(64)).sum().backward()
        optimizer.step()
        run.log({MARKUP + "loss": value})
        with run.phase(MARKUP):
            pass
    run.end(RuntimeError(MARKUP))
    text = show(browser, tmp_path)
    assert f"Run {MARKUP}" in text
    assert f"{MARKUP}loss" in text
    assert f"RuntimeError: {MARKUP}" in text
    assert browser.evaluate("document.querySelector('summary').textContent").startswith(MARKUP)
    assert browser.evaluate("document.querySelectorAll('script, img, [onerror]').length") == 0

    notebook = tmp_path / "notebook.html"
    notebook.write_text(stepscope.load(tmp_path)._repr_html_())
    browser.open(notebook)
    assert problems(browser) == []
    assert browser.evaluate("[...document.body.children].map(e => e.tagName)") == ["IFRAME"]


@pytest.mark.parametrize(
    "values",
    [[], [0, 0], [5, 5], [math.nan, math.inf], [-1.7e308, 1.7e308], [5e-324, 1e-323], [-3, -3]],
)
def test_odd_series_draw_without_an_error(browser, tmp_path, values):
    with stepscope.start(tmp_path, quiet=True) as run:
        for value in values:
            run.log({"odd": value})
    assert ("odd" in show(browser, tmp_path).split("System")[0]) == bool(values)
