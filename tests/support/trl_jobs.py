"""Real TRL trainers on a tiny model and a tokenizer of made-up words. Nothing is downloaded."""

import os
import random

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")

import datasets
import tokenizers
import torch
import transformers
import trl

from tests.support.transformers_jobs import ARGUMENTS

datasets.disable_progress_bars()
WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(10))]
SETTINGS = {**ARGUMENTS, "bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": 4}


def tokenizer():
    words = tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def model(kind=transformers.LlamaForCausalLM):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    made = kind(transformers.LlamaConfig(**sizes, **tokens, num_labels=1))
    # TRL loads a reference model from the policy's folder.
    folder = f"{kind.__name__}-{os.getpid()}"
    made.save_pretrained(folder)
    return kind.from_pretrained(folder)


def reward_model():
    return model(transformers.LlamaForSequenceClassification)


def text(dice):
    return "".join(f" {word}" for word in dice.choices(WORDS[2:], k=dice.randint(2, 7)))


def rows(count, *columns):
    dice = random.Random(0)
    return [{column: text(dice) for column in columns} for _ in range(count)]


def words_in(*texts):
    return sum(len(each.split()) for each in texts)


class Tally:
    """A reward function that keeps its own count of what it is shown."""

    __name__ = "tally"

    def __init__(self):
        self.completions = self.tokens = self.generated = 0

    def __call__(self, prompts, completion_ids, **_):
        self.completions += len(completion_ids)
        self.generated += sum(map(len, completion_ids))
        self.tokens += sum(map(len, completion_ids)) + words_in(*prompts)
        return [float(len(ids)) for ids in completion_ids]


def online(kind, rewards, *callbacks, extra=None, **arguments):
    """`kind` is "GRPO" or "RLOO"."""
    settings = {**SETTINGS, "num_generations": 4, "max_completion_length": 12, "beta": 0.0, **arguments}
    return getattr(trl, f"{kind}Trainer")(
        model=model(),
        reward_funcs=rewards,
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=datasets.Dataset.from_list(rows(256, "prompt")),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **(extra or {}),
    )


def offline(kind, data, *callbacks, extra=None, **arguments):
    """`kind` is "DPO", "KTO", "Reward" or "SFT"."""
    return getattr(trl, f"{kind}Trainer")(
        model=reward_model() if kind == "Reward" else model(),
        args=getattr(trl, f"{kind}Config")(**{**SETTINGS, "num_train_epochs": 1, **arguments}),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **(extra or {}),
    )


def weights(trainer):
    return [parameter.tolist() for parameter in trainer.model.parameters()]
