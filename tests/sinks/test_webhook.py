import contextlib
import copy
import dataclasses
import http.server
import json
import logging
import multiprocessing
import pickle
import socket
import threading
import time
import traceback
from email.utils import formatdate
from pathlib import Path

import pytest

from telemetry_callbacks import Telemetry
from telemetry_callbacks._core import alert_names
from telemetry_callbacks._core.guard import Guard
from telemetry_callbacks.sinks import Record, WebhookSink, _alerts, _webhook
from telemetry_callbacks.sinks._dispatcher import Dispatcher
from telemetry_callbacks.sinks._registry import check_sinks
from telemetry_callbacks.sinks._webhook_bodies import format_for
from telemetry_callbacks.sinks._webhook_http import post
from tests.support.loops import Crash, make_killed, train
from tests.support.sinks import NOW, deliver, run_info, summary, wait_until, window

SECRET = "T000/B000/s3cr3t"


class Hook(http.server.BaseHTTPRequestHandler):
    """Gives the server's `answers` in turn, each quoting the address, and then accepts everything."""

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((time.monotonic(), self.path, self.headers))
        status, headers = server.answers.pop(0) if server.answers else (200, {})
        if status is None:
            self.wfile.write(f"no HTTP at {self.path}\r\n".encode())
            return
        if status == 200:
            server.bodies.append(body)
        self.send_response(status, self.path)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(self.path.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.delenv("TELEMETRY_WEBHOOK_URL", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.requests, server.bodies, server.answers = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.texts = lambda: [body["text"] for body in server.bodies]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def event(name, message=None, after=0):
    return Record("event", 1200, NOW + after, {"name": name, "message": message or name})


def started(hook, **run):
    dispatcher = Dispatcher([WebhookSink(hook.url)], Guard())
    dispatcher.start(dataclasses.replace(run_info(), **run))
    return dispatcher


def test_alerts_and_the_result_are_posted_and_nothing_else(hook):
    names = sorted(alert_names.ALERTS - {"hang_ranks", "restart"})
    others = [window(1), event("loss_spike"), event("finite_loss"), window(1, kind="goodput")]
    end = summary(50, "preempted")
    end.values["report"].update(progress={"total_steps": 1000}, findings=[{"title": "Input is slow"}])
    assert not deliver([WebhookSink(hook.url)], [*others, *map(event, names), end]).dropped()
    assert hook.texts() == [
        *(f"Run demo, step 1,200: {name}" for name in names),
        "Run demo: preempted at step 50 of 1,000. Goodput 75.0% of 8.0 s. First finding: Input is slow.",
    ]
    assert [body["event"] for body in hook.bodies] == [*names, "result"]
    assert {(path, head["Content-Type"]) for _, path, head in hook.requests} == {
        (f"/{SECRET}", "application/json")
    }


def test_a_hang_on_several_ranks_is_one_message_with_the_verdict(hook, monkeypatch):
    monkeypatch.setattr(_alerts, "VERDICT_SECONDS", 60)
    dispatcher = started(hook, world_size=4)
    dispatcher.publish([event("hang"), event("straggler")])
    wait_until(lambda: hook.bodies)
    dispatcher.publish([event("hang_ranks", "Behind: rank 2", after=2)])
    dispatcher.close(30)
    assert hook.texts()[1:] == ["Run demo, step 1,200: Behind: rank 2"]


def test_a_hang_with_no_verdict_is_posted_while_the_job_still_hangs(hook, monkeypatch):
    monkeypatch.setattr(_alerts, "VERDICT_SECONDS", 0.05)
    hook.answers.append((503, {}))
    dispatcher = started(hook, world_size=4)
    dispatcher.publish([event("hang")])
    wait_until(lambda: hook.bodies)
    dispatcher.publish([event("hang_ranks", after=9)])
    dispatcher.close(30)
    assert hook.texts() == ["Run demo, step 1,200: hang"]


@pytest.mark.parametrize(
    ("names", "posted"),
    [
        (["restart"], "restart"),
        (["restart", "crash_loop"], "crash_loop"),
        (["crash_loop", "restart"], "crash_loop"),
    ],
)
def test_a_restart_in_a_crash_loop_is_one_message(hook, names, posted):
    deliver([WebhookSink(hook.url)], list(map(event, names)), run_info(attempt=4))
    assert [body["event"] for body in hook.bodies] == [posted]


def test_a_flood_is_limited_and_counted(hook):
    flood = [event("slowdown", after=second) for second in range(1000)]
    assert not deliver([WebhookSink(hook.url)], [*flood, event("failure", after=1000), summary(1)]).dropped()
    first, second, failure, result = hook.texts()
    assert first.endswith("slowdown") and "899 more like it" in second and failure.endswith("failure")
    assert result.endswith("Held back by the rate limit: 99 alerts.")


def test_names_stay_text_and_mention_nobody(hook):
    name = "<!channel> @here <@U1> <http://a|b> &lt; \ud800\n*x*"
    end = summary(1)
    end.values["report"]["findings"] = [{"title": name}]
    deliver([WebhookSink(hook.url)], [event("failure", name + "x" * 10**5), end], run_info(name=name))
    assert len(hook.bodies) == 2
    for body in hook.bodies:
        assert not any(part in body["text"] for part in ("<", ">", "@here", "\n"))
        assert body["text"].count("&lt;!channel&gt;") == body["text"].count("&amp;lt;") == 2
        assert body["mrkdwn"] is False and len(body["text"]) < 4000


def test_a_pause_may_be_given_as_a_date(hook):
    hook.answers.append((503, {"Retry-After": formatdate(time.time() + 300, usegmt=True)}))
    assert 240 < post(hook.url, b"{}").retry_after <= 300


def test_retries_wait_as_told_and_repeat_nothing(hook):
    hook.answers += [(200, {}), (500, {}), (None, {}), (200, {}), (429, {"Retry-After": "1"})]
    assert not deliver([WebhookSink(hook.url)], [event("hang"), event("failure"), summary(1)]).dropped()
    assert [body["event"] for body in hook.bodies] == ["hang", "failure", "result"]
    assert len(hook.requests) == 6
    assert hook.requests[5][0] - hook.requests[4][0] >= 1


def test_a_refused_message_costs_only_itself(hook, caplog):
    hook.answers.append((400, {}))
    dispatcher = deliver([WebhookSink(hook.url)], [window(1), event("hang"), summary(1)])
    assert dispatcher.dropped() == {"webhook": 1} and len(hook.requests) == 2 and len(caplog.messages) == 1


@pytest.mark.parametrize("status", [301, 403, 404, 410])
def test_a_webhook_that_is_gone_is_tried_once(hook, status, caplog):
    hook.answers.append((status, {"Location": hook.url}))
    assert deliver([WebhookSink(hook.url)], [event("hang"), summary(1)]).failed() == ["webhook"]
    [message] = caplog.messages
    assert len(hook.requests) == 1 and f"status {status}" in message


def test_a_login_in_the_address_is_sent_as_a_header(hook):
    deliver([WebhookSink(hook.url.replace("//", "//me:p%40ss@") + "\n")], [summary(1)])
    assert hook.requests[0][2]["Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("trouble", ["unset", "malformed", "refused", "garbled", "gone", "busy", "no TLS"])
def test_no_log_note_or_traceback_has_the_address(hook, trouble, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    hook.answers += 100 * [({"garbled": None, "gone": 404}.get(trouble, 503), {})]
    notes = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = {
            "unset": "",
            "malformed": f"http://[{SECRET} x",
            "refused": f"http://127.0.0.1:{closed.getsockname()[1]}/{SECRET}",
            "no TLS": hook.url.replace("http:", "https:"),
        }.get(trouble, hook.url)
        monkeypatch.setenv("TELEMETRY_WEBHOOK_URL", url)
        dispatcher = Dispatcher([WebhookSink()], Guard(notes.append))
        dispatcher.start(run_info())
        dispatcher.publish([event("hang")])
        wait_until(lambda: caplog.records)
        dispatcher.close(0.3)
    shown = [caplog.text, *notes]
    for _, error, _ in (record.exc_info for record in caplog.records if record.exc_info):
        shown += traceback.TracebackException.from_exception(error, capture_locals=True).format()
    assert dispatcher.dropped() == {"webhook": 1} and notes
    assert "s3cr3t" not in "".join(shown) and "127.0.0.1" not in "".join(shown)


@pytest.mark.parametrize(
    "url", [f"hooks/{SECRET}", f"file:///{SECRET}", f"http://h:x/{SECRET}", SECRET.encode()]
)
def test_a_bad_address_is_refused_without_being_repeated(url):
    with pytest.raises(ValueError, match="https://") as raised:
        WebhookSink(url)
    assert "s3cr3t" not in str(raised.value) and raised.value.__context__ is None


def test_an_address_given_as_a_sinks_name_is_not_repeated():
    with pytest.raises(ValueError, match="TELEMETRY_WEBHOOK_URL") as raised:
        check_sinks([f"https://example.invalid/{SECRET}"])
    assert "s3cr3t" not in str(raised.value)


def test_copies_work_but_no_pickle_holds_the_address(hook, monkeypatch, caplog):
    sink = WebhookSink(hook.url)
    sink.open(run_info())
    stored = pickle.dumps(sink)
    assert b"s3cr3t" not in stored and "s3cr3t" not in f"{sink!r} {vars(sink)}"
    deliver([pickle.loads(stored), copy.deepcopy(sink)], [summary(1)])
    assert len(hook.bodies) == 2
    monkeypatch.setattr(_webhook, "_addresses", {})  # as in another process
    assert deliver([pickle.loads(stored)], [summary(1)]).failed()
    assert "does not survive pickling" in caplog.text


def test_a_spawned_rank_gets_the_address(hook):
    child = multiprocessing.get_context("spawn").Process(
        target=deliver, args=([WebhookSink(hook.url)], [summary(1)])
    )
    child.start()
    child.join(120)
    assert (child.exitcode, len(hook.bodies)) == (0, 1)


def test_a_real_job_alerts_and_stores_no_address(hook, monkeypatch):
    monkeypatch.setenv("TELEMETRY_WEBHOOK_URL", hook.url)
    with Telemetry(run_name="job", sinks=["webhook"], hang_timeout_seconds=0.5) as telemetry:
        for step in range(3):
            with telemetry.step(step):
                wait_until(lambda step=step: step < 2 or "hang" in [body["event"] for body in hook.bodies])
        state = pickle.dumps(telemetry.state_dict())
    assert hook.texts()[-1].startswith("Run job: completed at step 3. Goodput ")
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert any(path.suffix == ".html" for path in files)
    assert not any(b"s3cr3t" in data for data in [state, *map(Path.read_bytes, files)])


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://hooks.slack.com/triggers/T/1/x", "json"),
        ("https://discord.com/api/webhooks/1/x", "discord"),
        ("https://PTB.discordapp.com:443/api/webhooks/1/x?thread_id=2", "discord"),
        ("https://discord.com/api/webhooks/1/x/slack", "slack"),
        ("https://chat.googleapis.com/v1/spaces/A/messages?key=k", "google_chat"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/1/triggers/manual", "teams"),
        ("https://default1.2.environment.api.powerplatform.com/powerautomate/automations", "teams"),
        ("https://notdiscord.com/discord.com", "json"),
        ("https://discord.com@example.invalid/", "json"),
    ],
)
def test_the_service_is_told_from_the_address_alone(url, service):
    assert format_for(url) == service


def test_each_service_gets_only_the_fields_that_it_documents_and_plain_text(hook):
    services = ["slack", "google_chat", "discord", "teams"]
    message = "<users/all> @everyone [a](http://b) _x_"
    for service in services:
        deliver([WebhookSink(hook.url, format=service)], [event("hang", message)])
    slack, google, discord, teams = hook.bodies
    assert slack.keys() == {"text", "mrkdwn", "unfurl_links"} and "&lt;users/all&gt;" in slack["text"]
    assert google.keys() == {"text"} and "users/all" in google["text"] and "<" not in google["text"]
    assert discord["content"].endswith("\\<users/all\\> @\u200beveryone \\[a\\](http://b) \\_x\\_")
    assert discord["allowed_mentions"] == {"parse": []}
    [attachment] = teams["attachments"]
    assert (teams["type"], attachment["contentType"]) == (
        "message",
        "application/vnd.microsoft.card.adaptive",
    )
    [block] = attachment["content"]["body"]
    assert block["inlines"] == [{"type": "TextRun", "text": f"Run demo, step 1,200: {message}"}]

    hook.answers.append((204, {}))  # how Discord accepts
    assert not deliver([WebhookSink(hook.url, format="discord")], 2 * [summary(1)], run_info()).dropped()
    deliver([WebhookSink(hook.url, format="discord")], [event("hang", "_" * 5000)])
    assert len(hook.bodies[-1]["content"]) == 2000
    with pytest.raises(ValueError, match="google_chat"):
        WebhookSink(format="gchat")


def events_of(hook):
    return [body["event"] for body in hook.bodies]


def test_a_failure_and_its_result_are_one_message(hook, clock):
    train(clock, [1] * 10, error=Crash(), sinks=[WebhookSink(hook.url)])
    [body] = hook.bodies
    assert (body["event"], body["status"]) == ("failure", "failed")
    assert "raised Crash after step 10. Result: failed at step 10. Goodput" in body["text"]


@pytest.mark.parametrize("progress", [0, 5])
def test_a_launcher_that_retries_does_not_flood_the_channel(hook, clock, progress):
    sinks = [WebhookSink(hook.url)]
    for attempt in range(8):
        train(clock, [1] * 5, start=10 + attempt * progress, error=Crash(), sinks=sinks)
        clock.sleep(10)
    # The second failure is told because the last word had been that the job was running again.
    assert events_of(hook) == ["failure", "restart", "failure", *([] if progress else ["crash_loop"])]
    del hook.bodies[:]
    clock.sleep(_alerts.QUIET_SECONDS)
    train(clock, [1] * 5, start=10 + 8 * progress, sinks=sinks)
    assert events_of(hook) == ["restart", "result"] and "more like it" in hook.texts()[0]


def test_repeated_kills_and_repeated_alerts_are_limited_across_attempts(hook, clock):
    for attempt in range(5):
        with Telemetry(run_name="run", sinks=[WebhookSink(hook.url)], html_report=False) as telemetry:
            for step in range(5 * attempt, 5 * attempt + 5):
                with telemetry.step(step):
                    clock.sleep(1)
                    telemetry.record({"loss": float("nan")})
        make_killed()
    assert [name for name in events_of(hook) if name != "result"] == ["non_finite_loss", "restart"]


def test_repeated_preemptions_are_limited_and_completion_is_always_told(hook):
    earlier = ()
    for attempt, status in enumerate(["preempted"] * 4 + ["completed"], 1):
        run = dataclasses.replace(run_info(attempt=attempt), earlier_alerts=earlier)
        deliver([WebhookSink(hook.url)], [summary(attempt, status)], run)
        earlier += (("preemption", NOW + attempt),)
    assert [body["status"] for body in hook.bodies] == ["preempted", "completed"]


def test_a_saved_configuration_masks_the_address_and_still_loads(hook, monkeypatch):
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Telemetry, "telemetry")
    sink = {"class_path": "telemetry_callbacks.sinks.WebhookSink", "init_args": {"url": hook.url}}
    config = parser.parse_args([f"--telemetry.sinks={json.dumps([sink])}"])
    saved = parser.dump(config)
    assert "WebhookSink" in saved and "s3cr3t" not in saved
    deliver(parser.instantiate(config).telemetry._options.sinks, [summary(1)])
    monkeypatch.setenv("TELEMETRY_WEBHOOK_URL", hook.url)
    deliver(parser.instantiate(parser.parse_string(saved)).telemetry._options.sinks, [summary(2)])
    assert [body["step"] for body in hook.bodies] == [1, 2]
