"""What a step is made of in each kind of trainer: its samples, and parts such as rollouts and rewards.

It holds all reaches into TRL, which it never imports.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from .._core import parts
from .._core.guard import guarded
from .._training import BatchCounts, Instrumentation, Patches, Training, UserPhase
from ._settings import trl_classes

_Call = Callable[..., Any]
_REFERENCE = UserPhase(parts.REFERENCE, productive=True)
_ROLLOUT = UserPhase(parts.ROLLOUT, productive=True)


class Recipe:
    """Counts and times the step of a trainer that trains on the batch that it is given.

    Subclasses serve TRL's trainers.
    """

    why_no_flop_count = ""
    _may_train_on_a_part = False  # of each batch, as a trainer does that generates for several steps at once

    def __init__(self, training: Training, tools: Instrumentation, trainer: Any) -> None:
        self._training, self._tools, self._trainer, self._guard = training, tools, trainer, tools.guard

    def tap(self) -> None:
        """Time the step's parts, and say what an unknown trainer hides."""
        name = type(self._trainer).__name__
        if self._is_overridden("training_step"):
            self._guard.note(
                f"{name} overrides training_step. All of that call counts as the step, and samples and "
                "tokens may leave out whatever it generates or repeats."
            )
        if self._is_overridden("training_step") or self._is_overridden("train"):
            self._time_generation()
        self._may_train_on_a_part = any(map(self._is_overridden, ("training_step", "_prepare_inputs")))
        if self._is_overridden("get_batch_samples"):
            self._guard.note(
                f"{name} overrides get_batch_samples, so any work that it does there, such as generating, "
                "counts as `data_loading`."
            )

    def _time_generation(self) -> None:
        """Take each call of the model's `generate` inside a batch for a rollout."""
        model = self._trainer.accelerator.unwrap_model(self._trainer.model)
        # A PPO trainer keeps its policy and its value model in one module.
        if hasattr(model := getattr(model, "policy", model), "generate"):
            in_batch = self._tools.timed(_ROLLOUT, lambda *_, **__: self._training.progress.in_batch)
            self._wrap(model, "generate", in_batch, "generation has no timer")

    def count(self, batch: Any) -> BatchCounts | None:
        """Count the batch that the step is about to be given."""
        counts = self._tools.count(batch)
        if self._may_train_on_a_part and counts is not None and type(counts.rows) is int:
            self._hold_against_batch_size(counts.rows)
        return counts

    def _hold_against_batch_size(self, rows: int) -> None:
        if rows > (size := self._trainer.args.train_batch_size):
            self._may_train_on_a_part = False  # once is enough
            self._tools.dispute_counts(
                f"{type(self._trainer).__name__} fetches {rows} rows for a batch of {size}, so it may train "
                "on only a part of them. All were counted"
            )

    def recount(self, counts: BatchCounts | None) -> BatchCounts | None:
        """Correct that count, once the step has shown what it trained on."""
        return counts

    def _is_overridden(self, method: str) -> bool:
        owner = next((kind for kind in type(self._trainer).__mro__ if method in vars(kind)), object)
        is_known = owner in trl_classes(self._trainer) and owner.__name__ in _RECIPES
        return not (is_known or owner.__module__.startswith(("transformers.", "builtins")))

    def _wrap(self, target: Any, name: str, wrapper: Callable[[_Call], _Call], otherwise: str) -> None:
        self._tools.patches.wrap(target, name, wrapper, f"This TRL differs, so {otherwise}.")


class Preferences(Recipe):
    """The recipe for KTO, and the base of those for other trainers that score with a reference model."""

    def tap(self) -> None:
        super().tap()
        trainer, unseen = self._trainer, "the reference model has no timer"
        if (reference := getattr(trainer, "ref_model", None)) is not None:
            self._wrap(reference, "forward", self._timed_model(_REFERENCE), unseen)
        elif hasattr(trainer, "ref_model") and hasattr(trainer.model, "peft_config"):
            # With PEFT, the reference is the policy under another adapter.
            for module in {sys.modules[k.__module__] for k in trl_classes(trainer)}:
                if hasattr(module, "use_adapter"):
                    self._wrap(module, "use_adapter", self._as_reference, unseen)

    def _timed_model(self, part: UserPhase) -> Callable[[_Call], _Call]:
        """Make a wrapper for a model's `forward`, which torch.compile passes through."""

        def wrapper(forward: _Call) -> _Call:
            timed = self._tools.timed(part, lambda *_, **__: self._training.progress.in_batch)(forward)
            return lambda *args, **named: (forward if torch.compiler.is_compiling() else timed)(
                *args, **named
            )

        return wrapper

    def _as_reference(self, use_adapter: _Call) -> _Call:
        @contextlib.contextmanager
        def timed_adapter(*args: Any, **kwargs: Any) -> Iterator[Any]:
            token = self._training.enter(_REFERENCE) if self._training.progress.in_batch else None
            try:
                with use_adapter(*args, **kwargs) as entered:
                    yield entered
            finally:
                self._training.leave(token)

        return timed_adapter


class Pairs(Preferences):
    """The recipe for DPO and reward modelling. A batch holds all chosen rows, and then all rejected ones."""

    def count(self, batch: Any) -> BatchCounts | None:
        if isinstance(batch, Mapping) and "attention_mask" in batch:
            return self._tools.count(batch, BatchCounts(samples=len(batch["attention_mask"]) // 2))
        return self._tools.count(batch)


class Rollouts(Preferences):
    """The recipe for GRPO and RLOO.

    Their step is given prompts, and trains on a slice of the latest rollout instead.
    """

    why_no_flop_count = "cannot count steps of which some generate. Give a number or a function."
    _unseen_slices = 0  # of the latest rollout. With `num_iterations`, each is trained on again
    _tokens_per_slice = 0.0
    _trained_on: BatchCounts | None = None

    def tap(self) -> None:
        super().tap()
        trainer, timed = self._trainer, self._tools.timed
        scoring = timed(UserPhase(parts.SCORING, productive=True))
        self._wrap(trainer, "_generate_and_score_completions", scoring, "rollouts may be taken for stalls")
        self._wrap(trainer, "_generate", self._generating, "rollouts have no timer and no count")
        self._wrap(trainer, "_calculate_rewards", self._rewarding, "rewards have no timer")
        self._wrap(trainer, "_prepare_inputs", self._slicing, "samples and tokens are unknown")
        if getattr(trainer, "use_vllm", False):
            # One rank may talk to the server for all. The others then wait for the server, not for it.
            server = getattr(trainer, "vllm_generation", None)
            for method, part in (("sync_weights", parts.WEIGHT_SYNC), ("generate", parts.ROLLOUT)):
                jointly = timed(UserPhase(part, productive=True, includes_waits=True))
                self._wrap(server, method, jointly, f"vLLM's {method} is not timed apart")

    def count(self, batch: Any) -> BatchCounts | None:
        self._trained_on = None
        return self._tools.count(batch, BatchCounts(0, 0))

    def recount(self, counts: BatchCounts | None) -> BatchCounts | None:
        options, found = self._tools.options, self._trained_on or BatchCounts()
        if counts is not None and options.samples_per_batch is None:
            counts = replace(counts, samples=found.samples)
        if counts is not None and options.tokens_per_batch is None:
            counts = replace(counts, tokens=found.tokens)
        return counts

    def _generating(self, generate: _Call) -> _Call:
        timed = self._tools.timed(_ROLLOUT)(generate)

        def counted(*args: Any, **kwargs: Any) -> Any:
            result = timed(*args, **kwargs)
            self._count_rollout(result)
            return result

        return counted

    @guarded
    def _count_rollout(self, result: Any) -> None:
        if not self._is_training():
            return
        prompts, completions = result[:2]
        prompt_tokens, lengths = sum(map(len, prompts)), list(map(len, completions))
        self._unseen_slices = self._trainer.args.steps_per_generation
        self._tokens_per_slice = (prompt_tokens + sum(lengths)) / self._unseen_slices
        options = self._tools.options
        are_the_samples = options.samples_per_batch is None and options.tokens_per_batch is None
        self._tools.add_rollout(lengths, prompt_tokens if are_the_samples else 0)

    def _slicing(self, prepare_inputs: _Call) -> _Call:
        def counted(*args: Any, **kwargs: Any) -> Any:
            inputs = prepare_inputs(*args, **kwargs)
            self._count_slice(inputs)
            return inputs

        return counted

    @guarded
    def _count_slice(self, inputs: Any) -> None:
        if not self._is_training() or not self._tokens_per_slice:
            return
        if not self._unseen_slices:
            self._trained_on = BatchCounts(0, 0)
            return
        self._unseen_slices -= 1
        prompts, completions = inputs["prompt_mask"], inputs["completion_mask"]
        # That option wipes a truncated completion from the mask, though the model still runs on it.
        is_wiped = getattr(self._trainer, "mask_truncated_completions", False)
        tokens = self._tokens_per_slice if is_wiped else prompts.sum() + completions.sum()
        self._trained_on = BatchCounts(len(completions), tokens)

    def _is_training(self) -> bool:
        progress = self._training.progress
        return progress.in_batch and not progress.evaluating

    def _rewarding(self, calculate_rewards: _Call) -> _Call:
        timed = self._tools.timed(UserPhase(parts.REWARD, productive=True))(calculate_rewards)

        def by_function(*args: Any, **kwargs: Any) -> Any:
            # Only for this call, so that nothing else meets our wrappers among the user's functions.
            with Patches(self._guard) as patches:
                self._time_each_reward(patches)
                return timed(*args, **kwargs)

        return by_function

    @guarded
    def _time_each_reward(self, patches: Patches) -> None:
        if not self._is_training():
            return
        trainer, timed = self._trainer, []
        for function, name in zip(trainer.reward_funcs, trainer.reward_func_names, strict=True):
            part = UserPhase(f"{parts.REWARD}/{str(name)[:100] or type(function).__name__}", productive=True)
            if isinstance(function, torch.nn.Module):
                patches.wrap(function, "forward", self._timed_model(part), "A reward model has no timer.")
                timed.append(function)
            elif _is_async(function):
                timed.append(functools.partial(self._await_reward, part.name, function))
            else:
                timed.append(self._tools.timed(part)(function))
        patches.shadow(trainer, "reward_funcs", timed)

    async def _await_reward(self, member: str, function: _Call, /, *args: Any, **kwargs: Any) -> Any:
        """Await and time one asynchronous reward function.

        TRL awaits these all at once, on a thread of its own.
        """
        since = self._tools.now_ns()
        rewards = await function(*args, **kwargs)
        self._tools.add_side_time(member, since)
        return rewards


_RECIPES: dict[str, type[Recipe]] = {
    "GRPOTrainer": Rollouts,
    "RLOOTrainer": Rollouts,
    "DPOTrainer": Pairs,
    "RewardTrainer": Pairs,
    "KTOTrainer": Preferences,
    "SFTTrainer": Recipe,
}


def recipe_for(training: Training, tools: Instrumentation, trainer: Any) -> Recipe:
    names = [kind.__name__ for kind in trl_classes(trainer)]
    return next((_RECIPES[name] for name in names if name in _RECIPES), Recipe)(training, tools, trainer)


def _is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
