"""The names of a step's productive parts, and of the tallies that a rollout leaves in its row.

A part such as `reward/judge` is a member of `reward`, whose time includes it.
"""

ROLLOUT = "rollout"
REWARD = "reward"
REFERENCE = "reference"
WEIGHT_SYNC = "weight_sync"
SCORING = "scoring"  # the rest of what makes a rollout ready to train on

COMPLETIONS = "completions"
COMPLETION_TOKENS = "completion_tokens"
LONGEST_TOKENS = "longest_tokens"  # what the completions would hold, were each as long as the longest
PROMPT_TOKENS = "prompt_tokens"  # only where the completions are also the job's samples

TIMER_PREFIX = "train/"


def is_member(name: str) -> bool:
    return "/" in name


def whole_of(name: str) -> str:
    """Give the part that `name` is a member of, or `name` itself."""
    return name.partition("/")[0]
