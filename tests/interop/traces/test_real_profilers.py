"""Traces that torch's and JAX's own profilers write on a CPU."""

import pytest


def test_torchs_trace_gives_its_operators_and_says_that_it_has_no_device(profile):
    import torch

    layer, schedule = torch.nn.Linear(256, 256), torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, with_stack=True, record_shapes=True) as profiler:
        for _ in range(4):
            layer(torch.ones(256, 256)).sum().backward()
            profiler.step()
    profiler.export_chrome_trace("trace.json.gz")
    found = profile("trace.json.gz", "--html", "page.html")
    assert found["devices"] == found["findings"] == [] and found["traces"][0]["steps"] == [1, 2, 3]
    theirs = {each.key: each for each in profiler.key_averages()}
    assert all(ours["calls"] == theirs[ours["name"]].count for ours in found["operators"])
    for ours in found["operators"][:3]:
        assert ours["seconds"] * 1e6 == pytest.approx(theirs[ours["name"]].self_cpu_time_total, rel=0.05)
    text = profile("trace.json.gz", text=True)
    assert "no device events" in text and "aten::addmm" in text and "idle" not in text


def test_jaxs_folder_gives_its_steps_once(profile):
    import jax

    square, ones = jax.jit(lambda x: x @ x), jax.numpy.ones((128, 128))
    square(ones)
    with jax.profiler.trace("logs", create_perfetto_trace=True):
        for step in range(3):
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                square(ones).block_until_ready()
    found = profile("logs")
    assert [trace["steps"] for trace in found["traces"]] == [[0, 1, 2]] and found["devices"] == []
    assert any(each["name"].startswith("PjitFunction") for each in found["operators"])
