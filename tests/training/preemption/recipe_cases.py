"""The manual's recipes for `request_stop`, run as they are written, against stand-ins on loopback."""

import http.server
import json
import os
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import lightning
import torch._dynamo  # noqa: F401

from tests.support.accounting import report
from tests.training.preemption import jobs, lightning_job
from tests.training.preemption.running import ends, logs, saved, start

MANUAL = Path(__file__).parents[3] / "docs" / "preemption.md"


def recipe(service):
    return re.search(rf"\*\*{service}\*\*.*?```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]


def has_trained():
    return Path("step-0").exists() and int(Path("step-0").read_text()) >= 3


def serve(answer):
    """`answer` takes a request, and gives a status and a body. Gives the server's host and port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_PUT = do_POST = do_GET

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


def follow(code, telemetry):
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.05))
    exec(code, {"telemetry": telemetry})


def stops_after_some_steps(on_start):
    ends(start(lightning_job.fit, 1, 5000, on_start=on_start), 143)
    assert report()["status"] == "preempted" and report()["steps"] > 3
    assert saved() == [f"last-{report()['steps']:09d}.ckpt"]


def case_ec2():
    def answer(request):
        if (request.command, request.path) == ("PUT", "/latest/api/token"):
            return (200, "secret") if request.headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
        if request.headers["X-aws-ec2-metadata-token"] != "secret":
            return 401, ""
        is_due = request.path == "/latest/meta-data/spot/instance-action" and has_trained()
        return (200, '{"action": "terminate", "time": "2030-01-01T00:02:00Z"}') if is_due else (404, "")

    def on_start(telemetry):
        code = re.sub(r"http://[^/]+", f"http://{serve(answer)}", recipe("EC2"))
        assert re.findall(r"\d+\.\d+\.\d+\.\d+", code) == ["127.0.0.1"]
        os.environ["no_proxy"] = "*"
        follow(code, telemetry)

    stops_after_some_steps(on_start)


def case_sagemaker():
    def answer(request):
        asked = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        assert (request.headers["X-Amz-Target"], asked) == (
            "SageMaker.DescribeTrainingJob",
            {"TrainingJobName": "j"},
        )
        status = "Interrupted" if has_trained() else "Training"
        return 200, json.dumps({"TrainingJobStatus": "InProgress", "SecondaryStatus": status})

    def on_start(telemetry):
        os.environ.update(AWS_ENDPOINT_URL=f"http://{serve(answer)}", TRAINING_JOB_NAME="j", no_proxy="*")
        follow(recipe("SageMaker"), telemetry)

    stops_after_some_steps(on_start)


def case_ray_train_on_its_side_thread():
    def job():
        names = {
            "lightning": lightning,
            "ray": SimpleNamespace(train=SimpleNamespace(get_preemption_info=has_trained)),
        }
        exec(recipe("Ray Train"), names)

        def train():
            try:
                lightning_job.fit(
                    500, on_start=lambda t: names.update(telemetry=t), callbacks=[names["RayNotices"]()]
                )
            except SystemExit as stop:
                names["code"] = stop.code

        (thread := threading.Thread(target=train)).start()
        thread.join()
        assert names["code"] == 143

    ends(start(job, 1), 0)
    assert jobs.latest("*.ckpt").name == "last-000000010.ckpt" and report()["status"] == "preempted"
    assert "as in Ray Train" in logs()
