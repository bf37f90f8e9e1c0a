"""Planted faults, in traces whose right answers are known to the microsecond."""

from pathlib import Path

import pytest

from tests.support.traces import ALL_REDUCE, DEVICE_COPY, FETCH, GEMM, UPLOAD, TraceWriter


def one_step(style="torch", rank=None, origin=0):
    writer = TraceWriter(style, rank, origin)
    writer.step(1, 0, 1000)
    return writer


def idle(found):
    return {(c["kind"], c["name"], c["function"]): round(c["seconds"] * 1e6) for c in found["idle"]}


def worth(found):
    return {finding["category"]: round(finding["seconds"] * 1e6) for finding in found["findings"]}


def test_idle_time_goes_to_input_operators_and_the_users_function(profile):
    writer = one_step()
    writer.function("train.py", 1, "<module>", 0, 1000)
    writer.operator(FETCH, 0, 300)
    writer.operator("aten::stack", 100, 200)
    writer.function("model.py", 7, "forward", 300, 600)
    writer.function("torch/nn/modules/linear.py", 120, "forward", 490, 600)
    writer.function("transformers/activations.py", 9, "gelu", 400, 450)
    writer.operator("aten::linear", 500, 600)
    writer.operator("aten::addmm", 510, 600)
    writer.work(GEMM, 610, 1000, launched=600)
    found = profile(writer.save())
    assert idle(found) == {
        ("input", FETCH, "<module>"): 300,
        ("python", None, "forward"): 200,
        ("operator", "aten::linear", "forward"): 100,
        ("queued", None, None): 10,
    }
    [finding] = found["findings"]
    assert worth(found) == {"host_bound": 600} and "num_workers" in finding["advice"]
    assert ("model.py", 7) in {(cause["file"], cause["line"]) for cause in finding["causes"]}


@pytest.mark.parametrize(("blocked_from", "charged"), [(10, 300), (450, 50)])
def test_a_sync_is_charged_with_the_idle_time_after_it_up_to_the_lead_that_it_lost(
    profile, blocked_from, charged
):
    writer = one_step()
    writer.work(GEMM, 0, 500, launched=0)
    writer.operator("aten::item", blocked_from - 1, 503)
    writer.sync(blocked_from, 502)
    writer.function("train.py", 30, "log_metrics", 500, 800)
    writer.work(GEMM, 800, 1000, launched=800)
    found = idle(profile(writer.save()))
    assert found["sync", "aten::item", "log_metrics"] == charged and sum(found.values()) == 300


def test_the_backward_threads_operator_is_named_with_the_main_threads_function(profile):
    writer = one_step()
    writer.function("train.py", 9, "train_step", 0, 700)
    writer.operator("MmBackward0", 200, 600, tid=99)
    writer.work(GEMM, 600, 1000, launched=600, tid=99)
    assert idle(profile(writer.save())) == {
        ("python", None, "train_step"): 200,
        ("operator", "MmBackward0", "train_step"): 400,
    }


def test_gaps_with_work_queued_do_not_blame_the_host(profile):
    writer = one_step()
    for start in range(0, 1000, 100):
        writer.work(GEMM, start + 60, start + 100, launched=0 if start > 300 else None)
    found = profile(writer.save())
    assert idle(found) == {("queued", None, None): 600} and not found["findings"]
    assert "work was queued" in found["notes"][0]


@pytest.mark.parametrize(
    ("name", "start", "findings"),
    [
        (UPLOAD, 700, {"blocking_copies": 300}),
        (DEVICE_COPY, 700, {}),
        (ALL_REDUCE, 500, {"exposed_communication": 300}),
    ],
)
def test_only_what_no_compute_hides_is_a_finding(profile, name, start, findings):
    writer = one_step()
    writer.work(GEMM, 0, 700, launched=0)
    writer.work(name, start, 1000, launched=0, stream=8)
    assert worth(profile(writer.save())) == findings
    writer.work(GEMM, 700, 1000, launched=0)
    assert "No findings: waits for the host" in profile(writer.save(), text=True)


def test_the_rank_that_the_others_wait_for_is_found_though_clocks_differ(profile):
    for rank, arrives in enumerate([300, 320, 900, 310]):
        writer = one_step(rank=rank, origin=rank * -77_777)
        writer.work(GEMM, 0, arrives, launched=0)
        writer.work(ALL_REDUCE, arrives, 1000, launched=1)
        writer.save(f"traces/{rank}.json")
    found = profile("traces")
    late = found["ranks"][0]
    assert (late["rank"], late["came_last"], round(late["others_waited_seconds"] * 1e6)) == (2, 1, 590)
    assert "what rank 2 does" in found["findings"][0]["advice"]
    assert "The others wait for rank 2" in profile("traces", text=True)


def test_collectives_of_different_groups_are_not_compared(profile):
    for rank in range(4):
        writer = one_step(rank=rank)
        writer.work(
            ALL_REDUCE, 0, 100 if rank < 2 else 900, launched=0, **{"Process Group Name": str(rank // 2)}
        )
        writer.save(f"traces/{rank}.json")
    assert [each["waited_seconds"] for each in profile("traces")["ranks"]] == [0] * 4


def test_many_ranks_fit_on_one_screen(profile):
    for rank in range(64):
        writer = one_step(rank=rank)
        writer.operator("aten::mm", 0, 300)
        writer.work(GEMM, 300, 500 + rank, launched=300)
        writer.work(ALL_REDUCE, 500 + rank, 1000, launched=301)
        writer.save(f"traces/{rank}.json")
    lines = profile("traces", text=True).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100


def test_names_stay_text_in_the_terminal_and_on_the_page(profile):
    from tests.support.browser import accessibility_faults, chromium

    name = '"><img src=x onerror=alert(1)>\x1b[2J{{7*7}}`'
    writer = one_step()
    writer.operator(name, 0, 600)
    writer.function(name, 1, name, 0, 600)
    writer.work(name, 600, 1000, launched=600)
    assert "\x1b" not in profile(writer.save(), "--html", "page.html", text=True)
    with chromium() as browser:
        page = browser.new_page()
        page.goto(Path("page.html").absolute().as_uri())
        assert accessibility_faults(page) == {}
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)  # the page's own
        assert "<img src=x" in page.inner_text("#calls") and "{{7*7}}" in page.inner_text("#findings")
        lane, kernel = (page.locator(f".lane.device {part}").bounding_box() for part in (".blocks", "i"))
        assert kernel["width"] / lane["width"] == pytest.approx(0.4, abs=0.01)
