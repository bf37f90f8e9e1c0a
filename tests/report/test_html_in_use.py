"""The page as a person uses it: by mouse, finger and keyboard, on any screen and in either theme."""

import gzip
from pathlib import Path

import pytest
from msgspec import structs

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._core import records as r
from telemetry_callbacks._journal import codec
from telemetry_callbacks._report.build import report_from_records
from telemetry_callbacks._report.model import render_html
from telemetry_callbacks._report.schema import Cause, KeptTrace, StepBreakdown
from tests.report.fleet.journals import NOW, attempt
from tests.report.test_html import browser, point_at, report, visit
from tests.support.accounting import journals, quiet, records
from tests.support.browser import accessibility_faults, swipe
from tests.support.step_series import records_of
from tests.support.synthetic import write_run

__all__ = ["browser", "report", "visit"]

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
LOSS = "[data-line=loss]"


@pytest.fixture(scope="module")
def text(report):
    return render_html(report)


def scale(page, chart, axis):
    return page.evaluate(
        "([chart, axis]) => plots.filter(({u}) => u.root.closest(chart)).map(({u}) => u.scales[axis])"
        ".flatMap(({min, max}) => [min, max])",
        [chart, axis],
    )


def drag(page, chart, start, end):
    point_at(page, chart, start)
    page.mouse.down()
    point_at(page, chart, end)
    page.mouse.up()


def test_the_vertical_range_fits_what_is_shown_after_every_zoom(visit, text):
    page = visit(text)
    whole, line = scale(page, LOSS, "y"), page.evaluate("run.lines.loss.kept")
    for start, end in ((0.5, 0.8), (0.0, 0.3)):
        drag(page, LOSS, start + 0.01, end)
        (first, last), (low, high) = scale(page, LOSS, "x"), scale(page, LOSS, "y")
        shown = [mean for x, mean in zip(line["x"], line["mean"], strict=True) if first <= x <= last]
        assert low <= min(shown) and max(shown) <= high and high - low < (whole[1] - whole[0]) / 5
    drag(page, LOSS, 0.5, 0.52)  # between two windows, where only the line that joins them is seen
    low, high = scale(page, LOSS, "y")
    assert high - low < 0.1
    page.dblclick(f"{LOSS} .u-over")
    assert scale(page, LOSS, "y") == whole and page.is_hidden("#zoom-out")


@pytest.mark.parametrize("ratio", [1.5, 2, 3])
def test_labels_keep_their_size_on_a_dense_screen(visit, text, ratio):
    page = visit(text, device_scale_factor=ratio)
    fonts = page.evaluate("plots.flatMap(({u}) => u.axes.map((axis) => parseFloat(axis.font[0])))")
    assert set(fonts) == {12 * ratio}


def test_a_finger_reads_zooms_and_goes_back_and_still_scrolls(visit, text):
    page = visit(text, **PHONE)
    page.locator(LOSS).evaluate("chart => chart.scrollIntoView({block: 'center'})")
    page.evaluate("new Promise(requestAnimationFrame)")
    box = page.locator(f"{LOSS} .u-over").bounding_box()
    quarter, half = ((box["x"] + box["width"] * share, box["y"] + 80) for share in (0.25, 0.5))
    page.touchscreen.tap(*quarter)
    assert "Step 1,500" in page.inner_text("#tip")
    swipe(page, quarter, half)
    assert scale(page, LOSS, "x") == scale(page, "#heat-chart", "x") == pytest.approx([1500, 3000], abs=60)
    page.tap("#zoom-out")  # while the swipe still has momentum
    page.wait_for_selector("#zoom-out", state="hidden")
    assert scale(page, LOSS, "x") == [0, 6000]
    before = page.evaluate("scrollY")
    swipe(page, half, (half[0], half[1] - 150))
    page.wait_for_timeout(200)
    assert page.evaluate("scrollY") > before + 50 and scale(page, LOSS, "x") == [0, 6000]


def test_the_keyboard_alone_reaches_reads_and_zooms_a_chart(visit, text):
    page = visit(text)
    page.focus("nav a:text('Steps')")
    for key in ("Enter", "Tab"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.dataset.line") == "step-time"
    assert page.is_visible("#chart-keys")
    page.keyboard.press("Tab")
    page.wait_for_timeout(100)  # for the scroll to it, which hides a tooltip
    page.keyboard.press("Shift+ArrowLeft")
    assert "Step 2,400" in page.inner_text("#tip")
    page.keyboard.press("+")
    assert scale(page, LOSS, "x") == pytest.approx([1200, 4200]) and "2,400" in page.inner_text("#tip")
    for key in ("End", "Shift+ArrowRight"):
        page.keyboard.press(key)
    assert scale(page, LOSS, "x") == pytest.approx([1500, 4500])
    page.keyboard.press("0")
    assert scale(page, LOSS, "x") == [0, 6000]

    page.focus("#heat-chart")
    page.wait_for_timeout(100)
    for key in ("Shift+ArrowDown", "ArrowDown", "Shift+ArrowRight"):
        page.keyboard.press(key)
    assert "Rank 11 · node-1" in page.inner_text("#tip")


def test_the_bar_never_hides_the_focus_and_a_wide_table_scrolls_by_keys(visit, text):
    page = visit(text, viewport={"width": 390, "height": 500})
    page.focus("footer summary")
    stops = []
    while not page.evaluate("Boolean(document.activeElement.closest('nav'))"):
        stops.append(page.evaluate("document.activeElement.className"))
        assert page.evaluate("document.activeElement.getBoundingClientRect().top") >= 44, stops
        page.keyboard.press("Shift+Tab")
    assert sum("scroll" in stop for stop in stops) >= 2 and sum("chart" in stop for stop in stops) > 8


@pytest.mark.parametrize("screen", [{}, {"color_scheme": "dark", **PHONE}], ids=["wide light", "narrow dark"])
def test_axe_finds_nothing_and_the_headline_is_on_the_first_screen(visit, text, screen):
    page = visit(text, **screen)
    assert accessibility_faults(page) == {}
    width, height = page.viewport_size.values()
    for part in ("#goodput strong", "#goodput dt:text('Cost')", "#goodput .legend li:nth-child(2)"):
        box = page.locator(part).bounding_box()
        assert box["x"] + box["width"] <= width and box["y"] < height


def test_the_theme_is_remembered(visit, text):
    page = visit(text)
    page.click("#theme")
    page.reload()
    assert page.evaluate("document.documentElement.dataset.theme") == "dark"


def test_ranks_get_a_verdict_and_the_axis_of_the_other_charts(visit, text):
    assert "Rank 11 is slower" in visit(text).inner_text("#ranks")
    page = visit(render_html(load_report(write_run("logs", steps=500, world_size=4))))
    assert "No rank is slower" in page.inner_text("#ranks")
    assert "Steps250 to 300" in point_at(page, "#heat-chart", 0.55)


def test_a_traces_link_leads_to_the_file_from_wherever_the_page_is_saved(browser, command):
    times = [0.2 if 200 <= step < 400 else 0.1 for step in range(600)]
    start, *rest, end = records_of(times)
    kept = r.Event(0, 230, "trace", "A trace was kept.", detail="traces/slow.json.gz")
    journal = Path("a folder/journal/rank-00000", "attempt-0001-abc.jsonl")
    journal.parent.mkdir(parents=True)
    journal.write_bytes(codec.encode([start, *rest, kept, end]))
    Path("a folder/traces").mkdir()
    Path("a folder/traces/slow.json.gz").write_bytes(content := gzip.compress(b"{}"))
    Path("pages").mkdir()
    for destination in ("a folder/report.html", "pages/elsewhere.html"):
        command("report", "a folder", "--html", destination)
        with browser.new_context() as context:
            page, errors = context.new_page(), []
            page.on("pageerror", errors.append)
            page.goto(Path(destination).absolute().as_uri())
            with page.expect_download() as download:
                page.click("#findings a")
            assert Path(download.value.path()).read_bytes() == content and not errors
    assert "<code>traces/slow.json.gz" in command("report", "a folder", "--html", "-").out


def test_a_hanging_run_says_so_and_costs_share_one_format(visit, clock):
    hang = r.Event(10**6, 100, "hang", "Hang: no progress.")
    attempt("run", data=0.01, ending=None, began=NOW - 3602, more=[hang], cost_per_device_hour=20.0)
    page = visit(render_html(load_report("telemetry/run")))
    assert page.locator(".status").all_inner_texts() == ["hanging", "hanging"]
    costs = page.locator("#breakdown td:last-child").all_inner_texts()
    assert {len(cost.strip().partition(".")[2]) for cost in costs} == {2}


@pytest.fixture
def with_every_picture(clock):
    """A page that has stages, the step's inside, productive parts and a trace."""
    with Telemetry(**quiet(log_every_n_steps=5)) as telemetry:
        for step in range(40):
            with telemetry.step(step):
                with telemetry.phase("rollout", productive=True):
                    clock.sleep(2 + step % 3)
                with telemetry.phase("reward", productive=True):
                    clock.sleep(1)
                clock.sleep(1)
    start, *rest = records(journals()[0])
    totals = {"productive": 8 * 10**6, "data_loading": 2 * 10**6}
    start.stages_before = [r.StageTotals("validate", "completed", start.origin - 20, totals, 640)]
    made = report_from_records("run", [[start, *rest]], [])
    long_name = "a_function_with_a_very_long_name_" * 3
    inside = StepBreakdown(
        host_seconds=40.0,
        copy_seconds=10.0,
        communication_seconds=20.0,
        sources={"host_seconds": "300 looks", "lines": "300 looks at the stack"},
        lines=[Cause(kind="line", name=long_name, file="/src/model.py", line=41, seconds=30.0)],
        traces=[KeptTrace("request", 10, 13, ["traces/rank-0.json.gz"], {long_name: 0.6}, {})],
    )
    made._figures = structs.replace(made._figures, step_breakdown=inside)
    return render_html(made)


@pytest.mark.parametrize("screen", [{}, {"color_scheme": "dark", **PHONE}], ids=["wide light", "narrow dark"])
def test_the_pictures_of_stages_parts_and_the_steps_inside_meet_the_same_standard(
    visit, with_every_picture, screen
):
    page = visit(with_every_picture, **screen)
    assert accessibility_faults(page) == {}
    assert "host_seconds" not in page.inner_text("main")
    width = page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for section in ("stages", "inside", "parts", "traces"):
        page.click(f"nav a[href='#{section}']")
        assert page.evaluate("document.activeElement.id") == section
        first_figure = page.locator(f"#{section} td.n").first.bounding_box()
        assert first_figure["x"] + first_figure["width"] <= width
