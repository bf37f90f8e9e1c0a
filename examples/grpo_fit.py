"""Teaches a tiny model to count upwards with TRL's GRPO, in about half a minute. Nothing is downloaded.

One of its rewards waits for a pretend judge, so the summary shows what a slow reward costs beside generation.
It needs `pip install trl`, and uses a GPU if there is one.
"""

import argparse
import os
import random
import time
from itertools import pairwise

os.environ.setdefault("USE_HUB_KERNELS", "0")  # on a GPU, Transformers would download kernels

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from telemetry_callbacks.transformers import TelemetryCallback

WORDS = ["<pad>", "<eos>", *"0123456789"]


def counts_upwards(prompts, completions, **_):
    texts = [
        f"{prompt} {completion}".split() for prompt, completion in zip(prompts, completions, strict=True)
    ]
    return [sum(int(b) == (int(a) + 1) % 10 for a, b in pairwise(text)) / len(text) for text in texts]


def slow_judge(completions, **_):
    """Stands for a service that is asked about one completion after another."""
    time.sleep(0.02 * len(completions))
    return [0.1 * (len(completion.split()) >= 4) for completion in completions]


def make_trainer(steps):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=1, eos_token_id=1, **sizes)
    return GRPOTrainer(
        model=LlamaForCausalLM(config),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ),
        reward_funcs=[counts_upwards, slow_judge],
        train_dataset=Dataset.from_dict({"prompt": random.choices(WORDS[2:], k=1000)}),
        args=GRPOConfig(
            "checkpoints",
            max_steps=steps,
            per_device_train_batch_size=8,
            steps_per_generation=4,  # so only every fourth step holds a rollout
            max_completion_length=48,
            learning_rate=1e-3,
            bf16=torch.cuda.is_available(),
            logging_steps=40,
            save_strategy="no",
        ),
        callbacks=[TelemetryCallback(log_every_n_steps=10)],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    make_trainer(parser.parse_args().steps).train()
