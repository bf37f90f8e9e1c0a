"""The page in real Chromium."""

import contextlib
import math
import shutil
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry, load_report
from telemetry_callbacks._core import records as r
from telemetry_callbacks._report.build import report_from_records
from telemetry_callbacks._report.model import render_html
from telemetry_callbacks._report.schema import Finding
from tests.report.histories import Attempt, history, with_causes
from tests.support.browser import chromium, find_chromium
from tests.support.step_series import records_of
from tests.support.synthetic import write_run

HOSTILE = "</script><b>"
SECTIONS = ["goodput", "findings", "breakdown", "timeline", "steps", "ranks", "timers", "input", "hardware"]
SECTIONS += ["cost", "events", "notes"]
PAINTED = """(canvas, name) => {
    const wanted = colour(name).match(/\\d+/g).map(Number);
    // From a copy, since Chromium warns of a canvas that is read again and again.
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let i = 0; i < data.length; i += 4)
        count += data[i + 3] > 200 && [0, 1, 2].every((c) => Math.abs(data[i + c] - wanted[c]) < 6);
    return count;
}"""


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if find_chromium() is None:
        pytest.skip("needs chromium on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a page's text. Afterwards, none may have complained or asked for anything but itself."""
    complaints = []

    def open_page(text, **options):
        path = Path(f"page-{len(browser.contexts)}.html").absolute()
        path.write_text(text, encoding="utf-8")
        page = pages.enter_context(contextlib.closing(browser.new_context(**options))).new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        page.goto(path.as_uri())
        return page

    with contextlib.ExitStack() as pages:
        yield open_page
    assert complaints == []


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return load_report(
        write_run(
            tmp_path_factory.mktemp("logs"),
            steps=6000,
            world_size=16,
            checkpoints=6,
            kills=(2700,),
            stalls={1300: 95},
            nan_steps=range(5000, 5100),
            straggler=11,
            ray=True,
            price=3.2,
        )
    )


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map((section) => section.id)")


def painted(page, selector, tone):
    return page.locator(f"{selector} canvas").evaluate(PAINTED, tone)


def point_at(page, selector, across, down=0.5):
    plot = page.locator(f"{selector} .u-over")
    plot.scroll_into_view_if_needed()
    page.evaluate("new Promise(requestAnimationFrame)")
    box = plot.bounding_box()
    page.mouse.move(box["x"] + box["width"] * across, box["y"] + box["height"] * down)
    return page.locator("#tip").text_content()


def test_the_first_screen_says_what_to_fix_and_what_it_is_worth(visit, report):
    page, figures = visit(render_html(report), viewport={"width": 1280, "height": 720}), report.to_dict()
    assert sections(page) == SECTIONS
    assert page.inner_text("#goodput strong") == f"{figures['goodput']:.1%}"
    first, card = figures["findings"][0], page.locator(".findings li").first
    share = first["seconds"] / figures["wall_seconds"]
    for part in (first["title"], f"{share:.1%} of the run", f"{share * figures['cost']['total']:.2f}"):
        assert part in card.inner_text()
    box = card.bounding_box()
    assert box["y"] + box["height"] < 720
    assert page.locator("#breakdown tbody tr").count() == len(figures["seconds"])
    assert "Ray Data" in page.inner_text("#input")
    assert "Rank 11" in page.inner_text("#ranks table")


def test_charts_show_phases_spikes_replays_and_the_slow_rank(visit, report):
    page = visit(render_html(report))
    for tone in ("productive", "lost", "downtime", "stall", "save", "straggler"):
        assert painted(page, "#timeline-chart", tone) > 100, tone
    assert painted(page, "[data-line=loss]", "bad") > 10
    spike = point_at(page, "[data-line=step-time]", 1300 / 6000)
    assert "step 1,300" in spike
    # The spike runs off the top, so that it does not flatten the other steps.
    assert page.evaluate("plots.find(({kind}) => kind == 'step').u.scales.y.max") < 1
    assert "to 95." in spike
    assert "Lost to a restart" in point_at(page, "[data-line=loss]", 2400 / 6000)
    assert "NaN" in point_at(page, "[data-line=loss]", 5050 / 6000)
    assert "Rank 11 · node-1" in point_at(page, "#heat-chart", 0.9, 11.5 / 16)
    before = page.locator("#heat-chart").screenshot()
    page.click("#heat-views button:text('train/data')")
    assert page.locator("#heat-chart").screenshot() != before


def test_divergence_spikes_causes_and_what_is_left(visit):
    first = Attempt(0, 100, "failed", ranks=2)
    second = Attempt(100, 300, "killed", nan_from=250, events=((150, "loss_spike"),))
    page = visit(render_html(with_causes(history(first, second, total_steps=1000))))
    shown = page.inner_text("main")
    for text in ("300 of 1,000 steps", "1 rank, after 2", "To finish", "rank 1 on node-3 ran out of memory"):
        assert text in shown
    assert "The loss diverged in step 250" in page.inner_text("#goodput")
    assert page.locator(".causes code").all_inner_texts() == [
        "data.py:41 in __getitem__, 2.6 s",
        r"callback: <b>\x1b[2J",
    ]
    assert painted(page, "[data-line=loss]", "data") > 10
    assert "Loss spike" in point_at(page, "[data-line=loss]", 0.5)
    assert "Loss spike" not in point_at(page, "[data-line=loss]", 0.4)


def test_slowdowns_are_shaded_on_the_step_chart(visit):
    times = [0.2 if 200 <= step < 300 else 0.12 if step >= 700 else 0.1 for step in range(1000)]
    page = visit(render_html(report_from_records("run", [records_of(times)], [])))
    alphas = page.evaluate(
        """(steps) => {
            const { u } = plots.find(({ u }) => u.root.closest("[data-line=step-time]"));
            const copy = new OffscreenCanvas(u.ctx.canvas.width, u.ctx.canvas.height)
                .getContext("2d", { willReadFrequently: true });
            copy.drawImage(u.ctx.canvas, 0, 0);
            const y = u.valToPos(0.03, "y", true);
            return steps.map((step) => copy.getImageData(u.valToPos(step, "x", true), y, 1, 1).data[3]);
        }""",
        [190, 210, 290, 310, 690, 710, 990],
    )
    assert [alpha > 0 for alpha in alphas] == [False, True, True, False, False, True, True]


def test_the_page_uses_plain_words(visit):
    report = load_report(write_run("logs", steps=100, gpus=True))
    shown = visit(render_html(report)).inner_text("main")
    assert "peak FLOP/s" in shown and "hook" not in shown
    assert "Warm-up" in shown and "Compilation" not in shown


def test_charts_by_step_zoom_together_and_go_back(visit, report):
    page = visit(render_html(report))
    ranges = "plots.filter(({kind}) => kind == 'step').map(({u}) => [u.scales.x.min, u.scales.x.max])"
    point_at(page, "[data-line=loss]", 0.25)
    page.mouse.down()
    point_at(page, "[data-line=loss]", 0.5)
    page.mouse.up()
    assert len(zoomed := page.evaluate(ranges)) > 2
    assert all(limits == pytest.approx([1500, 3000], abs=20) for limits in zoomed)
    page.dblclick("[data-line=loss] .u-over")
    assert all(limits == [0, 6000] for limits in page.evaluate(ranges))


def test_it_follows_the_system_theme_until_switched_and_fits_a_phone(visit, report):
    page = visit(render_html(report), color_scheme="dark", viewport={"width": 390, "height": 800})
    brightness = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    assert page.evaluate(brightness) < 40
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.click("#theme")
    assert page.evaluate(brightness) > 220
    assert painted(page, "#timeline-chart", "downtime") > 100


def test_names_stay_text(visit):
    names = {key: f"{key}{HOSTILE}" for key in ("run_name", "host", "timer", "phase", "metric")}
    report = load_report(write_run("logs", steps=400, world_size=4, straggler=2, checkpoints=100, **names))
    texts = {key: f"{key}{HOSTILE}<!--`<i>`" for key in ("title", "evidence", "advice")}
    report._figures.findings.append(Finding(f'"{HOSTILE}', None, **texts))
    page = visit(render_html(report))
    shown = page.inner_text("main")
    assert all(f"{key}{HOSTILE}" in shown for key in [*names, *texts])
    assert page.title().startswith(names["run_name"])
    assert names["host"] in point_at(page, "#heat-chart", 0.9)
    assert any(names["phase"] in point_at(page, "#timeline-chart", at / 100) for at in range(50, 80))
    harmless = {key: value.replace("<", "[") for key, value in names.items()}
    twin = load_report(write_run("twin", steps=400, world_size=4, straggler=2, checkpoints=100, **harmless))
    twin._figures.findings.append(Finding("", None, **dict.fromkeys(texts, "`x`")))
    assert page.locator("main *").count() == visit(render_html(twin)).locator("main *").count()


def test_in_a_notebook_nothing_leaks_either_way(visit, report):
    host = "<!doctype html><link rel=icon href=data:,><style>h1{display:none}</style><p>cell</p>"
    page = visit(host + report._repr_html_() * 2)
    assert page.evaluate("[typeof uPlot, typeof plots, document.styleSheets.length]") == [
        *["undefined"] * 2,
        1,
    ]
    assert page.eval_on_selector("p", "p => getComputedStyle(p).marginTop") == "16px"
    frame = page.frames[1]
    assert frame.is_visible("h1")
    assert painted(frame, "#timeline-chart", "productive") > 100
    frame.click("nav a:text('Timers')")
    assert frame.url == "about:srcdoc"
    assert frame.evaluate("scrollY") > 1000


def test_a_fit_leaves_its_page_with_only_the_sections_that_have_data(visit, clock):
    options = {"sinks": [], "system_interval_seconds": None, "print_summary": False, "log_every_n_steps": 5}
    with Telemetry(run_name="fit", **options) as telemetry:
        for step in range(20):
            with telemetry.step(step):
                clock.sleep(0.5)
                telemetry.record({"loss": math.nan, "odd": [1e308, -1e308, math.inf, 0.0][step // 5]})
    page = visit(Path(telemetry.run_dir, "report.html").read_text(encoding="utf-8"))
    assert not {"ranks", "hardware", "cost"} & set(sections(page))
    assert "500 ms" in point_at(page, "[data-line=step-time]", 0.5)
    assert "NaN" in point_at(page, "[data-line=loss]", 0.5)


@pytest.mark.parametrize("rows", [[], [r.Begin(0), r.Steps(0, 0, [1000])]], ids=["no time", "one step"])
def test_a_report_with_no_folder_and_next_to_no_data(visit, rows):
    report = report_from_records("bare", [[r.Start(1, "bare", "a", 1.7e9), *rows]], [])
    page = visit(render_html(report))
    assert ("steps" in sections(page)) == bool(rows)
    assert not {"ranks", "timers", "input", "hardware", "cost", "events"} & set(sections(page))
    assert "None" not in page.inner_text("main")


@pytest.mark.parametrize("fault", ["deleted", "not among the sources"])
def test_without_the_journal_the_figures_still_come(visit, fault):
    folder = write_run("logs", steps=300, kills=(200,))
    report = load_report(folder)
    if fault == "deleted":
        shutil.rmtree(folder)
    elif fault == "not among the sources":
        report._run.sources.pop()
    page = visit(render_html(report))
    assert page.locator("canvas").count() == 0
    assert "no charts" in page.inner_text("#notes")
    assert page.locator("#timeline tbody tr").count() == 2
    assert "Disk read" in page.inner_text("#hardware table")


def test_a_million_steps_keep_their_one_spike(visit):
    plan = {"stalls": {123_457: 3}, "loss_spikes": {800_020: 7.5}, "system_seconds": None}
    text = render_html(
        load_report(write_run("logs", steps=10**6, checkpoints=1000, kills=(400_321,), **plan))
    )
    assert len(text.encode()) < 3e6
    page = visit(text)
    assert "step 123,457" in point_at(page, "[data-line=step-time]", 0.123457)
    assert "to 7.5" in point_at(page, "[data-line=loss]", 0.80005)


def test_one_slow_rank_in_1024_is_seen_and_named(visit):
    text = render_html(
        load_report(write_run("logs", steps=20_000, world_size=1024, straggler=613, system_seconds=600))
    )
    assert len(text.encode()) < 3e6
    assert "Rank 613 · node-76" in point_at(visit(text), "#heat-chart", 0.9, 613 / 1024)
