"""The page of runs in real Chromium."""

from pathlib import Path

import pytest

from telemetry_callbacks._core import records as r
from telemetry_callbacks._report.fleet import run_pages, table
from tests.report.fleet.journals import HOUR, NOW, attempt
from tests.report.test_html import browser, visit
from tests.support.browser import accessibility_faults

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
    page.click("#states [data-state=killed]")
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
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    page.locator("#groups .pick:visible").click()
    assert listed(page) == ["a" + HOSTILE, "b" + HOSTILE]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.fixture
def saved_page(command, browser, clock):
    """Writes the page to a file, with the reports beside it, and opens it."""
    with browser.new_context() as context:

        def open_page():
            Path("out").mkdir(exist_ok=True)
            command("runs", "--html", "out/my runs.html")
            page = context.new_page()
            page.goto(Path("out/my runs.html").absolute().as_uri())
            return page

        yield open_page


def test_every_name_leads_to_a_current_report_that_has_the_same_word_for_its_status(saved_page):
    attempt("a #1?/b c")
    attempt("killed", ending=None)
    attempt("failed", ending="failed")
    attempt("running", ending=None, began=NOW - HOUR)
    attempt("hanging", ending=None, began=NOW - HOUR, more=[r.Event(0, 100, "hang", "No progress.")])
    for name in ("a #1?/b c", "killed"):
        Path("telemetry", name, "report.html").write_text("<h1>Its own page</h1>")
    page = saved_page()
    for name in ("killed", "failed", "running", "hanging"):
        row = page.locator("#runs tbody tr", has=page.get_by_role("link", name=name))
        assert row.locator(".status").inner_text() == name
        row.get_by_role("link").click()
        page.wait_for_url("**/run-*.html")
        assert (page.inner_text("h1"), page.inner_text("header .status")) == (name, name)
        page.go_back()
    page.get_by_role("link", name="a #1?/b c").click()
    page.wait_for_url("**/report.html")
    assert page.inner_text("h1") == "Its own page"


def test_past_the_limit_a_name_gives_the_command_and_old_pages_are_cleared(saved_page, monkeypatch):
    attempt("old one")
    attempt("killed", ending=None, began=NOW - 90 * HOUR)
    saved_page()
    Path("out/my runs_files/mine.html").touch()
    monkeypatch.setattr(run_pages, "MOST_PAGES", 1)
    page = saved_page()
    assert page.locator("#runs a").all_inner_texts() == ["killed"]
    page.click("#runs summary")
    assert page.inner_text("#runs details code").endswith("/old one' --html report.html")
    assert (
        len(list(Path("out/my runs_files").iterdir())) == 2 and Path("out/my runs_files/mine.html").exists()
    )


def test_filters_and_order_survive_going_back_and_a_reload(saved_page, fleet):
    page = saved_page()
    page.locator("#groups").get_by_role("button", name="vision").click()
    page.fill("#search", "run")
    page.click("#states [data-state=completed]")
    assert sort(page, "Goodput") == ["run-10", "run-9"]
    page.click("nav a:text('Hosts')")
    page.get_by_role("link", name="run-9").click()
    page.wait_for_url("**/run-*.html")
    for come_back in (page.go_back, page.reload):
        come_back()
        assert (listed(page), page.input_value("#search")) == (["run-10", "run-9"], "run")
        assert page.inner_text("#picked") == "team: vision"
        assert page.inner_text("#states [aria-pressed=true]") == "completed 2"
    page.goto(page.url.partition("#")[0] + "#runs=nothing&limit=x&pick=constructor&value=1&by=gone")
    page.click("#picked")
    assert listed(page) == ["speech", "run-9", "run-10", "broken"]


def test_one_filter_has_all_runs_that_need_attention(page_of, fleet):
    attempt("failed", ending="failed")
    attempt("left", ending="preempted")
    attempt("queued", ending="preempted", began=NOW - 1.5 * HOUR)
    attempt("resumed", ending="failed")
    attempt("resumed", start=100, began=NOW - 40 * HOUR)
    attempt("hung", ending=None, began=NOW - HOUR, more=[r.Event(0, 100, "hang", "No progress.")])
    page = page_of()
    page.click("#all-urgent")
    assert sorted(listed(page)) == ["broken", "failed", "hung", "left", "speech"]
    assert page.inner_text("#states [aria-pressed=true]") == "Needs attention 5"
    assert page.evaluate("document.activeElement.id") == "runs"


def test_the_team_that_wastes_most_comes_first_and_a_partial_cost_says_so(page_of, command):
    attempt("big", labels={"arch": "x", "team": "large"}, devices=100)
    attempt("small", labels={"arch": "x", "team": "wasteful"}, step=18, data=18, devices=19)
    priced = {"devices": 1, "cost_per_device_hour": 2.0}
    attempt("priced", labels={"arch": "y", "team": "wasteful"}, step=18, data=18, **priced)
    page = page_of(viewport={"width": 1280, "height": 720})
    assert listed(page, "groups") == ["wasteful", "large"]
    assert page.inner_text("#groups table:visible [aria-sort=descending]") == "Hours wasted"
    first = page.locator("#groups tbody tr").first
    assert first.bounding_box()["y"] < 720 and "for 1 of 2 runs" in first.inner_text()
    for shown in (page.inner_text("#findings"), " ".join(command("runs").out.split())):
        assert "for the 5.0% of those hours that have a price" in shown
    page.locator("#findings .pick").first.click()
    assert page.inner_text("#picked") == "finding: Data loading"


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark"), (390, "light")])
def test_axe_finds_nothing_and_the_main_figures_are_in_view(page_of, fleet, width, scheme):
    page = page_of(viewport={"width": width, "height": 800}, color_scheme=scheme)
    page.locator("#groups .pick").first.click()
    assert accessibility_faults(page) == {}
    for column in ("goodput", "cost", "loss"):
        box = page.locator(f"#runs td[data-column={column}]").first.bounding_box()
        assert box["x"] + box["width"] <= width


def test_the_keyboard_keeps_its_place_when_a_button_goes_away(page_of):
    attempt("run", labels={f"name-{index}": "value" for index in range(10)})
    page = page_of()
    focused = "document.activeElement.textContent"
    page.get_by_role("button", name="6 more").press("Enter")
    assert page.evaluate(focused) == "name-4 value"
    page.keyboard.press("Enter")
    assert page.inner_text("#picked") == "name-4: value" and listed(page) == ["run"]
    page.press("#picked", "Enter")
    assert page.evaluate(focused) == "All"


def test_a_large_table_is_compressed_and_works_the_same(page_of, fleet, monkeypatch):
    monkeypatch.setattr(table, "_MOST_PLAIN_BYTES", 0)
    attempt("é" + HOSTILE, labels={"note": "\N{SNOWMAN}\x1b"})
    page = page_of()
    assert page.get_attribute("#run-data", "type") == "application/gzip"
    page.wait_for_selector("#runs tbody tr")
    page.fill("#search", "\N{SNOWMAN}")
    assert listed(page) == ["é" + HOSTILE]
