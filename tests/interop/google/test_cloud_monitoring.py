import pickle
import random
import re
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._interop.google_steps import step_deviation
from telemetry_callbacks._ledger.curve import Rolling
from telemetry_callbacks.sinks import CloudMonitoringSink, Record, RetryableError
from telemetry_callbacks.sinks._base import PartlyDropped, SetupError
from telemetry_callbacks.sinks._details import TOTALS, Totals
from tests.interop.google.jobs import EPOCH, run_info, send
from tests.support.google_fakes import PROJECT, ZONE

pytestmark = pytest.mark.usefixtures("clock")


def totals(after=0, seconds=None, step=10, rolling=None, typical=None):
    detail = Totals(seconds or {"productive": float(after)}, 2, typical, typical and 0.125, rolling or {})
    return Record(TOTALS, step, EPOCH + after, {"detail": detail})


def sink_for(monitoring, **options):
    return CloudMonitoringSink(project=PROJECT, location="us-east5-a", client=monitoring.client, **options)


def test_series_have_googles_types_and_labels(monitoring):
    from ml_goodput_measurement.src.goodput_utils import BadputType

    native = ["device_init", "training_preparation", "compilation", "data_loading", "checkpoint_save"]
    native += ["checkpoint_restore", "lost_progress", "downtime", "other"]
    seconds = {"productive": 60.0, "stall": 4.0, "custom/Export": 1.0, "custom/export": 2.0}
    seconds |= dict.fromkeys(native, 1.0)
    rolling = {3600: {"productive": 30.0, "stall": 10.0}, 86400: {}}
    sink = pickle.loads(pickle.dumps(sink_for(monitoring, cluster_name="big")))
    send(sink, [totals(0, seconds, rolling=rolling, typical=1.5)], run_info(device="H100"))

    values, shared = monitoring.values, {"accelerator_type": "H100", "cluster_name": "big"}
    assert values("goodput_time", goodput_source="TOTAL", **shared) == [60]
    assert values("badput_time", badput_source="CUSTOM_BADPUT_EVENTS.EXPORT", **shared) == [3]
    assert values("total_elapsed_time", window_type="cumulative") == [76]
    assert repr(values("disruptions", window_type="cumulative") + values("max_productive_steps")) == "[2, 10]"
    assert values("step_time_deviation") == [0.125]
    assert monitoring.points["compute.googleapis.com/workload/performance", ()] == [(EPOCH, 1.5)]
    assert values("interval_goodput", goodput_source="TOTAL", rolling_window_size="3600") == [75]
    assert values("interval_badput", badput_source="CUSTOM_BADPUT_EVENTS.STALL") == [25]
    assert values("interval_badput", badput_source="OTHER") == [0]
    sources = {dict(labels).get("badput_source", ".") for _, labels in monitoring.points}
    assert len({source for source in sources if "." not in source} & BadputType.__members__.keys()) == 9
    place = {"location": "us-east5-a", "workload_id": "job", "replica_id": "0"}
    assert all(resource == ("compute.googleapis.com/Workload", place) for resource in monitoring.resources)
    assert monitoring.projects == {f"projects/{PROJECT}"}


@pytest.mark.parametrize(
    ("device", "machine"),
    [
        ("NVIDIA H100 80GB HBM3", "a3-highgpu"),
        ("NVIDIA A100-SXM4-40GB", "a2"),
        ("NVIDIA H200", "a3-ultragpu"),
        ("NVIDIA GB200", "a4x-highgpu"),
        ("TPU v4", "ct4p"),
        ("TPU v5 lite", "ct5lp"),
        ("TPU v5", "ct5p"),
        ("TPU v6 lite", "ct6e"),
        ("TPU7x", "tpu7x"),
    ],
)
def test_devices_get_the_name_that_google_gives_their_machine(device, machine, monitoring):
    from ml_goodput_measurement.src.goodput_utils import MACHINE_TYPE_TO_ACCELERATOR_TYPE_MAPPING as names

    send(sink_for(monitoring), [totals(1)], run_info(device=device))
    assert monitoring.values("goodput_time", accelerator_type=names[machine]) == [1]


@pytest.mark.parametrize("steps", [1, 99, 100, 1099, 1100])
def test_the_step_deviation_is_googles(steps):
    from ml_goodput_measurement.src import goodput_utils

    generator = random.Random(steps)
    times = [2 + generator.paretovariate(3) for _ in range(steps)]
    ideal = goodput_utils.compute_ideal_step_time(times)
    theirs = goodput_utils.compute_step_deviation_from_baseline({n: t - ideal for n, t in enumerate(times)})
    assert step_deviation(times) == pytest.approx(theirs)


def test_a_real_jobs_deviation_is_the_ninetieth_percentile_without_warm_up(monitoring, clock):
    with Telemetry(run_name="job", sinks=[sink_for(monitoring)], html_report=False) as telemetry:
        for step in range(150):
            with telemetry.step(step):
                clock.sleep(60 if step == 0 else 1.5 if step % 5 == 4 else 1)
    first, *_, last = monitoring.values("step_time_deviation")
    assert (first, last) == pytest.approx((0.1, 0.5))


def test_every_rolling_window_of_googles_dashboard_is_filled():
    import ml_goodput_measurement

    dashboard = Path(ml_goodput_measurement.__file__).parent / "dashboards/goodput_dashboard.json"
    charted = set(map(int, re.findall(r"rolling_window_size == (\d+)", dashboard.read_text())))
    rolling = Rolling()
    for hour in range(1, 200):
        rolling.add_downtime(hour * 3600 * 10**6, 3600 * 10**6)
    windows = rolling.seconds({"productive": 600 * 10**6})
    assert len(charted) == 3 and charted | {3600, 604800} == set(windows)
    for length, seconds in windows.items():
        assert seconds == pytest.approx({"productive": 600, "downtime": length - 600})


def test_unknown_step_figures_are_absent(monitoring):
    send(sink_for(monitoring), [totals()])
    assert not [kind for kind, _ in monitoring.points if kind.endswith(("performance", "deviation"))]


def test_points_keep_five_seconds_apart_and_the_final_totals_arrive(monitoring):
    send(sink_for(monitoring), [totals(after) for after in range(13)])
    assert monitoring.values("goodput_time") == [0, 5, 10, 12]


def test_many_series_are_split_and_a_retry_repeats_none(monitoring):
    records = [totals(0, {f"custom/{index}": 1.0 for index in range(450)})]
    monitoring.failures += [None, 429, 503]
    sink = sink_for(monitoring)
    sink.open(run_info())
    for _ in range(2):
        with pytest.raises(RetryableError):
            sink.write(records)
    sink.write(records)
    assert len(monitoring.points) == len(monitoring.resources) == 454


def test_points_that_are_too_old_are_counted(monitoring):
    with pytest.raises(PartlyDropped, match="25 hours") as raised:
        send(sink_for(monitoring), [totals(-26 * 3600), totals(1)])
    assert raised.value.count == 1 and monitoring.values("goodput_time") == [1]


def test_refused_access_names_the_role(monitoring):
    monitoring.failures.append(403)
    with pytest.raises(SetupError, match=r"roles/monitoring\.metricWriter"):
        send(sink_for(monitoring), [totals()])


def test_the_zone_comes_from_the_metadata_server(monitoring, server, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{server.port}")
    send(CloudMonitoringSink(project=PROJECT, client=monitoring.client), [totals()])
    assert monitoring.resources[0][1]["location"] == ZONE


def test_what_is_missing_is_named(monitoring, no_credentials):
    with pytest.raises(SetupError, match="gcloud auth"):
        CloudMonitoringSink().open(run_info())
    with pytest.raises(SetupError, match="GOOGLE_CLOUD_PROJECT"):
        CloudMonitoringSink(client=monitoring.client).open(run_info())
    with pytest.raises(SetupError, match="location="):
        CloudMonitoringSink(project=PROJECT, client=monitoring.client).open(run_info())
