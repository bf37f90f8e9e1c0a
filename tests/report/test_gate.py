"""`compare --fail-if-slower`: 0 says that the run is fine, 1 that it is not, and 3 that nobody can tell."""

import json
import math
import random
import re

import pytest

from telemetry_callbacks import Telemetry
from tests.report.runs import job
from tests.support.accounting import journals, quiet
from tests.support.loops import make_killed, train

FAILED, INCONCLUSIVE = 1, 3


@pytest.fixture
def gate(command):
    def run(*names, expect=0, limit=5, more=()):
        """Gives the text on one line, after a check that the JSON says the same."""
        arguments = ["compare", *(f"telemetry/{name}" for name in names), "--fail-if-slower", limit, *more]
        result = command(*arguments, "--json", expect=expect)
        outcome = {0: "passed", FAILED: "failed", INCONCLUSIVE: "inconclusive"}[expect]
        assert result.json["gate"]["outcome"] == outcome
        text = " ".join(command(*arguments, expect=expect).out.split())
        assert all(reason in text and reason in result.err for reason in result.json["gate"]["reasons"])
        return text

    return run


def jittery(seed, mean=0.1, deviation=0.5):
    dice = random.Random(seed)
    return lambda _: mean * dice.lognormvariate(-(deviation**2) / 2, deviation)


def edit_end(name, **fields):
    [path] = journals(name)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text(
        "".join(json.dumps(line | fields if line["type"] == "end" else line) + "\n" for line in lines)
    )


def test_the_same_run_passes(clock, gate):
    job(clock, "a", 200)
    job(clock, "b", 200, step=0.103)
    assert "The check passed" in gate("a", "b")


@pytest.mark.parametrize("steps", [0, 40, 200])
def test_a_crash_fails_however_fast_it_was(clock, gate, steps):
    job(clock, "a", 200)
    job(clock, "b", steps, step=0.05, crashes=True, total_steps=200)
    assert re.search(f"B failed at step {steps}.* raised Crash", gate("a", "b", expect=FAILED))
    gate("a", "b", expect=FAILED, more=["--allow-shorter"])


@pytest.mark.parametrize("ending", ["killed", "preempted", "interrupted"])
def test_so_does_any_other_end_short_of_completion(clock, gate, ending):
    job(clock, "a", 200)
    job(clock, "b", 40, total_steps=200)
    make_killed("b") if ending == "killed" else edit_end("b", status=ending)
    assert f"B was {ending} at step 40 of 200" in gate("a", "b", expect=FAILED)


@pytest.mark.parametrize(("loss", "first"), [(math.nan, 0), (math.nan, 120), (math.inf, 199)])
def test_a_divergence_fails(clock, gate, loss, first):
    job(clock, "a", 200)
    with Telemetry(**quiet(run_name="b")) as telemetry:
        for step in range(200):
            with telemetry.step(step):
                clock.sleep(0.1)
                telemetry.record({"loss": loss if step >= first else 1.0})
    assert f"NaN or infinite in step {first + 1}" in gate("a", "b", expect=FAILED)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"steps": 40}, "40 steps, against A's 200"),
        ({"steps": 0}, "0 steps, against A's 200"),
        ({"steps": 200, "start": 150}, "50 steps, against A's 200"),  # it found an old checkpoint
        ({"steps": 200, "size": 2, "step": 0.05}, "400 samples, against A's 800"),
        ({"steps": 200, "tokens_per_batch": 50, "step": 0.05}, "10,000 tokens, against A's 20,000"),
    ],
)
def test_less_work_fails_unless_it_is_meant(clock, gate, change, told):
    job(clock, "a", 200, tokens_per_batch=100)
    job(clock, "b", **change)
    assert f"B did less work: {told}" in gate("a", "b", expect=FAILED)
    gate("a", "b", more=["--allow-shorter"], expect=0 if change["steps"] else FAILED)


@pytest.mark.parametrize(
    "change", [{"steps": 100, "size": 8, "step": 0.2}, {"steps": 200, "tokens_per_batch": 96, "step": 0.096}]
)
def test_the_same_work_in_other_steps_passes(clock, gate, change):
    job(clock, "a", 200, tokens_per_batch=100)
    job(clock, "b", **change)
    gate("a", "b")


@pytest.mark.parametrize("source", ["guess", "disputed"])
def test_a_guessed_count_decides_nothing(clock, gate, command, source):
    job(clock, "a", 200)
    job(clock, "slower", 200, step=0.136, size=16)
    job(clock, "same", 200, size=1)
    for name in ("slower", "same"):
        with journals(name)[0].open("a") as journal:
            journal.write(json.dumps({"type": "settings", "settings": {"samples_source": source}}) + "\n")
    text = gate("a", "slower", expect=FAILED)
    assert "+36.0% time per step" in text and "samples of B are a guess" in text and "samples/s" not in text
    gate("a", "same")
    assert [row["samples_per_second"] for row in command("runs", "--json").json["runs"]] == [40, None, None]


def test_steps_stand_for_no_work_where_their_number_and_their_guessed_size_both_differ(clock, gate, command):
    job(clock, "large", 100, step=0.2, size=32)
    job(clock, "small", 400, step=0.1, size=8)
    job(clock, "crashed", 400, step=0.1, size=8, crashes=True)
    for name in ("large", "small", "crashed"):
        with journals(name)[0].open("a") as journal:
            journal.write(json.dumps({"type": "settings", "settings": {"samples_source": "guess"}}) + "\n")
    for names in (("large", "small"), ("small", "large")):
        text = gate(*names, expect=INCONCLUSIVE)
        assert "no common unit of work" in text and "Set samples_per_batch" in text and "faster" not in text
    assert (
        command("compare", "telemetry/large", "telemetry/small", "--json").json["verdict"] == "inconclusive"
    )
    assert "B failed at step 400" in gate("large", "crashed", expect=FAILED)


def test_runs_shows_a_step_time_that_includes_rollouts(clock, command):
    with Telemetry(**quiet()) as telemetry:
        for step in range(32):
            with telemetry.step(step):
                if step % 8 == 0:
                    with telemetry.phase("rollout", productive=True):
                        clock.sleep(4)
                clock.sleep(0.1)
    [row] = command("runs", "--json").json["runs"]
    assert row["step_seconds"] == pytest.approx(0.6, rel=0.05)


def test_a_run_that_is_still_running_is_inconclusive(clock, gate):
    job(clock, "a", 200)
    with Telemetry(**quiet(run_name="b")) as telemetry:
        for step in range(50):
            with telemetry.step(step):
                clock.sleep(0.1)
        telemetry.state_dict()
        while not journals("b"):
            pass
        assert "still running" in gate("a", "b", expect=INCONCLUSIVE)


@pytest.mark.parametrize("seed", range(4))
def test_noise_over_the_limit_is_inconclusive_and_the_length_that_it_names_decides(clock, gate, seed):
    for index, name in enumerate("ab"):
        job(clock, name, 70, step=jittery(10 * seed + index, deviation=0.25))
    text = gate("a", "b", expect=INCONCLUSIVE)
    assert "inconclusive" in text
    steps = int(re.search(r"runs of about ([\d,]+) steps", text)[1].replace(",", ""))
    gate("a", "b", limit=re.search(r"a limit of (\d+)%", text)[1])
    for index, (name, mean) in enumerate({"c": 0.1, "d": 0.1, "e": 0.11}.items()):
        job(clock, name, steps, step=jittery(10 * seed + index + 2, mean, 0.25))
    gate("c", "d")
    gate("c", "e", expect=FAILED)


def test_a_change_far_beyond_the_noise_is_decided_all_the_same(clock, gate):
    job(clock, "a", 70, step=jittery(1))
    job(clock, "b", 70, step=jittery(2, mean=0.2))
    gate("a", "b", expect=FAILED)
    gate("b", "a")


@pytest.mark.parametrize("slow", [range(120, 121), range(110, 135)])
def test_one_disturbance_neither_fails_a_run_nor_hides_a_slower_one(clock, gate, slow):
    job(clock, "steady", 300)
    job(clock, "disturbed", 300, step=lambda step: 0.1 + (step in slow) * 3 / len(slow))
    job(clock, "slower", 300, step=0.11)
    gate("steady", "disturbed", expect=INCONCLUSIVE)
    gate("disturbed", "slower", expect=INCONCLUSIVE)


def test_stalls_that_keep_coming_fail(clock, gate):
    job(clock, "a", 200)
    job(clock, "b", 200, step=lambda step: 3 if step in (30, 70, 135, 180) else 0.1)
    gate("a", "b", expect=FAILED)


def test_a_wait_for_the_processor_is_noise(clock, gate):
    job(clock, "a", 200)
    job(clock, "b", 200, step=0.15)
    gate("a", "b", expect=FAILED)
    edit_end("b", cpu_wait=0.2)
    assert "a host with a free processor" in gate("a", "b", expect=INCONCLUSIVE)
    edit_end("a", cpu_wait=0.3)  # the same seconds in both
    gate("a", "b", expect=FAILED)


def test_a_pace_that_drifts_within_runs_may_differ_between_them(clock, gate):
    job(clock, "a", 1500, step=lambda step: 0.1 * (1 + 0.04 * math.sin(step / 40)))
    job(clock, "b", 1500, step=lambda step: 0.112 * (1 + 0.04 * math.sin(step / 55)))
    assert "the pace drifted" in gate("a", "b", expect=INCONCLUSIVE)


@pytest.mark.parametrize(
    "pace",
    [lambda step: 1 + (step >= 1000), lambda step: 1 + step / 1500, lambda step: 1 + step % 500 / 1000],
    ids=["unfrozen layers", "growing sequences", "sorted in each epoch"],
)
def test_changes_of_pace_that_both_runs_share_are_no_noise(clock, gate, pace):
    for seed, (name, mean) in enumerate({"a": 0.1, "b": 0.1, "slower": 0.11}.items()):
        noisy = jittery(seed, mean, 0.03)
        job(clock, name, 1500, step=lambda step, noisy=noisy: noisy(step) * pace(step))
    gate("a", "b")
    gate("a", "slower", expect=FAILED)


def on_host(clock, name, slowness, step=0.1, busy=1.0):
    """A job on a host that is so many times slower, at all that runs on its processor."""
    step *= 1 + busy * (slowness - 1)
    job(clock, name, 200, step=step, fetch=0.001 * slowness, stops=[(None, 1, 0.002 * slowness)])
    edit_end(name, cpu_busy=busy)


@pytest.mark.parametrize("busy", [0.3, 1.0])
def test_a_slower_host_neither_fails_a_run_nor_hides_a_slower_one(clock, gate, busy):
    on_host(clock, "a", 1, busy=busy)
    on_host(clock, "slow host", 1.3, busy=busy)
    on_host(clock, "slow code", 1, step=0.11, busy=busy)
    assert "a steadier host" in gate("a", "slow host", expect=INCONCLUSIVE)
    gate("slow host", "slow code", expect=INCONCLUSIVE)
    gate("a", "slow code", expect=FAILED)


def test_the_hosts_speed_does_not_excuse_a_job_that_waits(clock, gate):
    on_host(clock, "a", 1, busy=0.03)
    on_host(clock, "b", 1.3, step=0.11, busy=0.03)
    gate("a", "b", expect=FAILED)


@pytest.mark.parametrize(("idle", "expect"), [(0, FAILED), (0.9, INCONCLUSIVE)])
def test_on_a_gpu_the_hosts_speed_excuses_only_the_time_in_which_the_gpu_is_idle(clock, gate, idle, expect):
    """The thread looks busy throughout, since it spins while it waits for the GPU."""
    for name, slowness, step in (("a", 1, 0.1), ("b", 1.3, 0.11)):
        on_host(clock, name, slowness, step, busy=0)
        edit_end(name, cpu_busy=1.0)
    gate("a", "b", expect=INCONCLUSIVE)
    for name in "ab":
        survey = {"type": "survey", "method": "cuda", "looks": 500, "time": 20_000_000}
        with journals(name)[0].open("a") as journal:
            journal.write(json.dumps({"type": "settings", "settings": {"device": "NVIDIA H100"}}) + "\n")
            journal.write(json.dumps(survey | {"host": round(idle * survey["time"])}) + "\n")
    gate("a", "b", expect=expect)


def test_slower_input_alone_is_not_put_down_to_the_host(clock, gate):
    on_host(clock, "a", 1)
    job(clock, "b", 200, fetch=0.012, stops=[(None, 1, 0.002)])
    edit_end("b", cpu_busy=1.0)
    gate("a", "b", expect=FAILED)


def test_several_baselines_show_how_runs_differ(clock, gate, command):
    for name, step in {"a1": 0.1, "a2": 0.1005, "a3": 0.0995, "odd": 0.12, "b": 0.11}.items():
        job(clock, name, 200, step=step)
    assert "B is 10.0% slower" in gate("a1", "a2", "a3", "b", expect=FAILED)
    gate("a2", "a3", "a1")
    assert "the baselines differ" in gate("a1", "a2", "odd", "b", expect=INCONCLUSIVE)
    listed = command("compare", "telemetry/a1", "telemetry/a2", "telemetry/b", "--json").json["baselines"]
    assert [each["run_name"] for each in listed] == ["a1", "a2"]


def test_baselines_under_one_name(clock, gate, command):
    for step in (0.1, 0.1, 0.11):
        train(clock, [step] * 100)
    assert "A2: " in gate("run", "run", more=["--run-a", 1, "--run-a", 2], expect=FAILED)
    assert "only one A" in command("compare", *["telemetry/run"] * 3, "--run-a", 1, expect=2).err
