"""The page of runs in real Chromium."""

from pathlib import Path

import pytest

from tests.report.fleet.journals import HOUR, NOW, attempt
from tests.report.test_html import browser, visit

__all__ = ["browser", "visit"]

HOSTILE = "<img src=x onerror=alert(1)>\"'</script>"


@pytest.fixture
def page_of(command, visit, clock):
    return lambda *args, **options: visit(command("runs", "--html", "-", *args).out, **options)


@pytest.fixture
def fleet():
    attempt("run-10", labels={"team": "vision"}, devices=2, cost_per_device_hour=1.0, hosts=["n1"])
    attempt("run-9", labels={"team": "vision"}, step=18, data=18, devices=10, hosts=["n10"])
    attempt("speech", labels={"team": "speech"}, step=27, data=9, devices=100, ending=None, hosts=["n1"])
    attempt("broken").write_text("junk")


def listed(page, section="runs"):
    cells = page.locator(f"#{section} tbody th:visible")
    return cells.evaluate_all("all => all.map((cell) => cell.dataset.text ?? cell.textContent.trim())")


def sort(page, heading, section="runs"):
    page.locator(f"#{section} thead").get_by_role("button", name=heading).click()
    return listed(page, section)


def test_it_sorts_by_value_with_the_unknown_last(page_of, fleet):
    page = page_of()
    assert listed(page) == ["speech", "run-9", "run-10", "broken"]
    assert sort(page, "Device-hours") == ["run-10", "run-9", "speech", "broken"]
    assert sort(page, "Goodput") == ["run-10", "speech", "run-9", "broken"]
    assert sort(page, "Goodput") == ["run-9", "speech", "run-10", "broken"]
    assert sort(page, "Run") == ["broken", "run-9", "run-10", "speech"]
    assert page.locator("#runs [aria-sort]").all_inner_texts() == ["Run"]
    assert listed(page, "hosts") == ["n1", "n10"]
    sort(page, "Hours used", "hosts")
    assert sort(page, "Hours used", "hosts") == ["n10", "n1"]


def test_it_filters_and_sums_what_is_left(page_of, fleet):
    page = page_of("--by", "status")
    assert page.locator("#goodput strong").inner_text() == f"{82 / 112:.1%}"
    assert "never ended" in page.locator("#attention li").first.inner_text()
    page.fill("#search", "VISION run")
    assert listed(page) == ["run-9", "run-10"]
    assert page.inner_text("#selection") == "2 of 4 runs · 12.0 device-hours · 58.3% goodput"
    page.fill("#search", "")
    page.click("#states [data-state=dead]")
    assert listed(page) == ["speech"]
    page.locator("#hosts").get_by_role("button", name="n1", exact=True).click()
    assert listed(page) == ["speech", "run-10"]
    page.locator("#findings").get_by_role("button", name="2 runs").click()
    assert listed(page) == ["speech", "run-9"]
    page.locator("#groups").get_by_role("button", name="completed").click()
    assert listed(page) == ["run-9", "run-10"]
    page.locator("#groups .tabs").get_by_role("button", name="team").click()
    assert listed(page, "groups") == ["speech", "vision", "(none)"]
    page.click("#picked")
    assert len(listed(page)) == 4
    page.fill("#search", "nothing has this")
    assert (listed(page), page.inner_text("#selection")) == ([], "0 of 4 runs")


def test_sorting_and_filtering_reach_the_runs_out_of_view(page_of):
    for index in range(130):
        attempt(f"run-{index}", steps=1, devices=index + 1, began=NOW - HOUR)
    page = page_of()
    assert len(listed(page)) == 100 and "run-0" not in listed(page)
    page.fill("#search", "run-0")
    assert listed(page) == ["run-0"]
    page.fill("#search", "")
    assert sort(page, "Device-hours")[0] == "run-0"
    page.click("#show-more")
    assert len(listed(page)) == 130 and page.is_hidden("#show-more")


def test_users_text_stays_text_and_a_phone_needs_no_sideways_scroll(page_of, fleet):
    for name in ("a", "b"):
        attempt(name + HOSTILE, labels={HOSTILE: HOSTILE}, hosts=[HOSTILE], ending=None, data=30)
    page = page_of("--by", HOSTILE, viewport={"width": 390, "height": 800})
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    page.locator("#groups .pick:visible").click()
    assert listed(page) == ["a" + HOSTILE, "b" + HOSTILE]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_a_name_leads_to_the_runs_own_page_unless_that_is_out_of_date(command, browser, clock):
    for name, ending in (("a #1?/b c", "completed"), ("dead", None)):
        attempt(name, ending=ending)
        Path("telemetry", name, "report.html").write_text("<h1>Its own page</h1>")
    Path("out").mkdir()
    command("runs", "--html", "out/runs.html")
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(Path("out/runs.html").absolute().as_uri())
        page.click("#runs a", strict=True)
        page.wait_for_url("**/report.html")
        assert page.inner_text("h1") == "Its own page"
