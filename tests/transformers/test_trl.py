"""TRL's trainers, for real, on tiny models. Counts are held against the reward function's own."""

import asyncio
import functools
import json
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
from pytest import approx

from telemetry_callbacks.transformers import TelemetryCallback
from tests.support import trl_jobs as jobs
from tests.support.accounting import Keeping, quiet, report
from tests.support.processes import free_port, run_python
from tests.support.step_series import findings_of
from tests.support.transformers_jobs import Calls


def callback(**options):
    return TelemetryCallback(**quiet(**options))


def timers(figures):
    return {name.removeprefix("train/"): timer["max_seconds"] for name, timer in figures["timers"].items()}


def counts(figures):
    return figures["throughput"]["samples"], figures["throughput"]["tokens"]


def waiting(clock, seconds, name="slow_judge"):
    def reward(completions, **_):
        clock.sleep(seconds)
        return [0.0] * len(completions)

    reward.__name__ = name
    return reward


def plant(trainer, clock, generation=0.0, update=0.0):
    """Give each call of `generate`, and each backward pass, that cost on the scripted clock."""
    generate = trainer.model.generate
    trainer.model.generate = lambda *args, **named: clock.sleep(generation) or generate(*args, **named)
    norm = next(p for name, p in trainer.model.named_parameters() if p.requires_grad)
    norm.register_hook(lambda _: clock.sleep(update))
    return trainer


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("GRPO", {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 8, "max_steps": 3}),
        ("GRPO", {"steps_per_generation": 2, "num_iterations": 2, "max_steps": 6}),
        ("GRPO", {"steps_per_generation": 2, "gradient_accumulation_steps": 4, "max_steps": 2}),
        ("GRPO", {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "max_steps": 6}),
        ("GRPO", {"steps_per_generation": 2, "mask_truncated_completions": True, "max_steps": 4}),
        ("RLOO", {"steps_per_generation": 2, "num_iterations": 2, "beta": 0.1, "max_steps": 8}),
    ],
)
def test_each_completion_and_token_counts_once(kind, arguments):
    tally = jobs.Tally()
    jobs.online(kind, [tally], callback(log_every_n_steps=5), **arguments).train()
    figures = report()
    assert counts(figures) == (tally.completions, tally.tokens)
    assert figures["step_parts"]["generation"]["mean_length"] == approx(tally.generated / tally.completions)
    assert not [note for note in figures["notes"] if "differs" in note or "overrides" in note]


@pytest.mark.parametrize("steps", [16, 20])
def test_rare_rollouts_are_productive_and_rates_cover_whole_cycles(clock, steps):
    sink, rewards = Keeping(), [waiting(clock, 2), waiting(clock, 0.25, "form")]
    telemetry = callback(sinks=[sink], log_every_n_steps=3)
    trainer = jobs.online("GRPO", rewards, telemetry, steps_per_generation=8, max_steps=steps)
    plant(trainer, clock, generation=0.75, update=0.025).train()
    figures, rollouts = report(), -(-steps // 8)
    assert figures["goodput"] == approx(1) and figures["events"] == []
    assert figures["throughput"]["samples"] == 4 * steps
    assert figures["throughput"]["samples_per_second"] == approx(10)
    assert sink.values("perf/samples_per_sec")[3:] == approx([10] * (-(-steps // 3) - 3))
    each = {"rollout": 0.75, "reward": 2.25, "reward/slow_judge": 2, "reward/form": 0.25}
    assert {name: timers(figures)[name] / rollouts for name in each} == approx(each)
    [finding] = figures["findings"]
    assert (finding["category"], finding["causes"][0]["name"]) == ("dominant_part", "slow_judge")
    assert trainer.reward_funcs == rewards


def test_completions_that_grow_longer_are_the_reason_for_a_slowdown(clock):
    def set_length(state, control):
        config = trainer.generation_config
        config.min_new_tokens = config.max_new_tokens = 4 if state.global_step < 8 else 10

    setting = Calls(on_step_begin=set_length)
    trainer = jobs.online("RLOO", [jobs.Tally()], callback(), setting, max_steps=16, steps_per_generation=2)
    trainer.model.register_forward_pre_hook(lambda *_: clock.sleep(0.25))
    trainer.train()
    [finding] = findings_of(report(), "slowdown")
    assert finding["title"] == "Completions grew longer, so generation takes 150% longer"
    assert (finding["start_step"], finding["seconds"]) == (8, approx(6))


def test_rollout_and_reward_agree_with_a_stopwatch():
    watch = Counter()

    def timed(name, function):
        @functools.wraps(function)
        def call(*args, **named):
            start = time.perf_counter()
            result = function(*args, **named)
            watch[name] += time.perf_counter() - start
            return result

        return call

    def busy(completions, **_):
        return [float(sum(i * i for i in range(200_000)) % 3) for _ in completions]

    generating = {"max_completion_length": 96, "generation_kwargs": {"min_new_tokens": 90}}
    trainer = jobs.online("GRPO", [timed("reward", busy)], callback(), max_steps=6, **generating)
    trainer.model.generate = timed("rollout", trainer.model.generate)
    trainer.train()
    assert {name: timers(report())[name] for name in watch} == approx(dict(watch), rel=0.05)


def test_all_kinds_of_reward_are_named_and_training_is_unchanged():
    class Service:
        async def __call__(self, completions, **_):
            await asyncio.sleep(0.05)
            return [float(len(text)) for text in completions]

    def scaled(factor, completions, **_):
        return [factor * text.count("w1") for text in completions]

    def fit(*callbacks):
        rewards = [Service(), functools.partial(scaled, 2.0), jobs.reward_model()]
        extra = {"reward_processing_classes": [None, None, jobs.tokenizer()]}
        trainer = jobs.online("GRPO", rewards, *callbacks, extra=extra, max_steps=3, beta=0.1)
        trainer.train()
        return trainer

    bare, watched = fit(), fit(callback())
    assert jobs.weights(bare) == jobs.weights(watched) != jobs.weights(SimpleNamespace(model=jobs.model()))
    found = timers(report())
    assert {f"reward/{name}" for name in watched.reward_func_names} | {"reference", "scoring"} <= found.keys()
    assert 0.15 <= found["reward/Service"] <= found["reward"]
    assert not {"_generate", "_prepare_inputs"} & vars(watched).keys()


def test_what_an_evaluation_generates_is_evaluation(clock):
    tally = jobs.Tally()
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    extra = {"eval_dataset": jobs.datasets.Dataset.from_list(jobs.rows(1, "prompt"))}
    trainer = jobs.online(
        "GRPO", [tally, waiting(clock, 1)], callback(), extra=extra, max_steps=4, **evaluating
    )
    trainer.train()
    figures = report()
    assert (figures["seconds"]["evaluation"], timers(figures)["reward"]) == approx((2, 4))
    assert (figures["throughput"]["samples"], tally.completions) == (16, 24)


def test_a_resume_in_the_middle_of_a_cycle_counts_each_step_once():
    settings = {"steps_per_generation": 4, "save_strategy": "steps", "save_steps": 2}
    jobs.online("GRPO", [jobs.Tally()], callback(), max_steps=2, **settings).train()
    jobs.online("GRPO", [jobs.Tally()], callback(), max_steps=8, **settings).train("out/checkpoint-2")
    figures = report()
    assert (len(figures["attempts"]), figures["throughput"]["samples"]) == (2, 32)


def test_a_generation_server_and_its_weight_sync(clock):
    """vLLM needs a GPU, so a stand-in takes the place of TRL's client for it."""

    class Server:
        def sync_weights(self):
            clock.sleep(0.5)

        def generate(self, prompts, **_):
            clock.sleep(1)
            completions = [[2] * (index + 1) for index in range(len(prompts))]
            return prompts, completions, [[[-1.0]] * len(ids) for ids in completions], None, None

    trainer = jobs.online("GRPO", [jobs.Tally()], callback(), max_steps=3)
    trainer.use_vllm, trainer._last_loaded_step = True, -1
    trainer.vllm_generation = Server()
    trainer.train()
    figures = report()
    assert (timers(figures)["rollout"], timers(figures)["weight_sync"]) == approx((3, 1.5))
    generation = figures["step_parts"]["generation"]
    assert (generation["tokens_per_second"], generation["wait_for_longest_share"]) == approx((10, 6 / 16))
    generating, syncing = findings_of(figures, "dominant_part")
    assert "use_vllm" not in generating["advice"] and syncing["title"].startswith("Sending weights")


PAIRS = jobs.rows(30, "prompt", "chosen", "rejected")


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("DPO", {"gradient_accumulation_steps": 2}),
        ("DPO", {"precompute_ref_log_probs": True}),
        ("Reward", {"pad_to_multiple_of": 8}),
    ],
)
def test_a_pair_is_one_sample(kind, arguments):
    jobs.offline(kind, PAIRS, callback(), **arguments).train()
    tokens = sum(jobs.words_in(row["prompt"], *row.values()) + 2 for row in PAIRS)
    assert counts(report()) == (30, tokens)


def test_kto_counts_its_rows_and_not_those_made_for_the_kl_term():
    rows = [row | {"label": bool(i % 2)} for i, row in enumerate(jobs.rows(24, "prompt", "completion"))]
    jobs.offline("KTO", rows, callback()).train()
    figures = report()
    assert counts(figures) == (24, sum(jobs.words_in(row["prompt"], row["completion"]) + 1 for row in rows))
    assert timers(figures)["reference"] > 0


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"padding_free": True, "max_length": None},
        {"packing": True, "max_length": 32},
        {"packing": True, "max_length": 32, "pad_to_multiple_of": 16, "per_device_train_batch_size": 2},
    ],
)
def test_sft_counts_the_sequences_in_its_packed_rows(arguments):
    rows = jobs.rows(40, "text")
    jobs.offline("SFT", rows, callback(), **arguments).train()
    assert counts(report()) == (40, sum(jobs.words_in(row["text"]) + 1 for row in rows))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_the_reference_model_has_a_timer(clock, kind, lora):
    extra = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])} if lora else {}
    if kind == "DPO":
        trainer = jobs.offline(kind, PAIRS, callback(), extra=extra, max_steps=3)
    else:
        trainer = jobs.online(kind, [jobs.Tally()], callback(), extra=extra, max_steps=3, beta=0.1)
    model = trainer.model if lora else trainer.ref_model
    query = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
    query.register_forward_hook(lambda layer, *_: clock.sleep(getattr(layer, "disable_adapters", True)))
    module = sys.modules[type(trainer).__module__]
    before = dict(vars(module))
    trainer.train()
    assert timers(report())["reference"] == approx(3) and vars(module) == before


@pytest.mark.warm("trainers", launches=True)
def test_two_ranks():
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    run_python("-m", "torch.distributed.run", *launch, Path(__file__).with_name("two_ranks_of_trl.py"))
    own = [json.loads(Path(f"results-{rank}.json").read_text()) for rank in (0, 1)]
    figures = report("grpo")
    assert counts(figures) == tuple(own[0][name] + own[1][name] for name in ("completions", "tokens"))
    reward = figures["timers"]["train/reward"]
    assert (reward["min_rank"], reward["max_rank"], reward["ranks"]) == (0, 1, 2)
    assert reward["max_seconds"] == approx(own[1]["slept"], rel=0.05) and reward["min_seconds"] < 0.3
    assert "stall" not in figures["seconds"] and figures["stragglers"][0]["rank"] == 1
    assert "Most of that is in `train/reward`" in findings_of(figures, "straggler_wait")[0]["evidence"]
    assert sum(finding["seconds"] or 0 for finding in figures["findings"]) <= figures["wall_seconds"]
    assert report("dpo")["throughput"]["samples"] == 32
