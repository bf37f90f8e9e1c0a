import json
import signal
from pathlib import Path

import pytest
import transformers

from tests.session.distributed.outcome import named
from tests.session.distributed.stopwatch import Slept
from tests.support.accounting import report
from tests.support.processes import free_port, run_python
from tests.support.transformers_jobs import attempts, sample

pytestmark = pytest.mark.warm("trainers", launches=True)

HERE = Path(__file__).parent


def test_signals_get_their_status_and_each_resume_joins_the_run():
    has_jit = hasattr(transformers.TrainingArguments, "enable_jit_checkpoint")
    plan = [("SIGKILL", 6), ("SIGTERM", 10), ("SIGINT", 14), *[("jit", 17)] * has_jit, ("none", -1)]
    run_python(HERE / "dying_job.py", env={"PLAN": json.dumps(plan)})
    codes = json.loads(Path("codes.json").read_text())
    assert codes == [-signal.SIGKILL, -signal.SIGTERM, 1, *[0] * has_jit, 0]
    (folder,) = Path("telemetry").iterdir()
    figures = report(folder.name)
    # The Trainer saves step 17 as step 18 begins, and still makes that step.
    rest = [("preempted", 12, 18), ("completed", 17, 20)] if has_jit else [("completed", 12, 20)]
    assert attempts(figures) == [("killed", 0, 6), ("preempted", 4, 10), ("interrupted", 8, 14), *rest]
    assert figures["seconds"].keys() >= {"lost_progress", "downtime", "checkpoint_restore"}


def test_two_ranks_under_torchrun_name_the_straggler():
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    run_python("-m", "torch.distributed.run", *launch, HERE / "two_ranks.py")
    tokens = sum(int(sample(index)["attention_mask"].sum()) for index in range(160))
    for rank in (0, 1):
        results = json.loads(Path(f"results-{rank}.json").read_text())
        assert results["bare"] == results["data"] == results["compute"]
    for cause in ("data", "compute"):
        figures, slept = report(cause), Slept(Path(), cause)
        assert (figures["status"], figures["world_size"], figures["steps"]) == ("completed", 2, 20)
        assert named(figures) == [(1, cause)]
        assert figures["seconds"]["straggler_wait"] == slept.wait()
        assert figures["throughput"]["samples"] == 160
        assert abs(figures["throughput"]["tokens"] - tokens) < 0.05 * tokens
        assert "differs" not in str(figures["notes"])
