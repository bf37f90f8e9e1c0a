"""The time of a hook that the interpreter calls goes to the line that set it off."""

import gc
import subprocess
import sys

from telemetry_callbacks._session.causes.frames import own_stack
from telemetry_callbacks._session.causes.stacks import Stacks


def test_an_audit_hook_is_not_the_cause_whatever_its_parameters():
    """In a child, as an audit hook stays for good."""
    script = """
import copy, sys
from telemetry_callbacks._session.causes.frames import own_stack
from telemetry_callbacks._session.causes.stacks import Stacks

def look(event):
    if event == "builtins.id":
        stacks.append(own_stack())

class Auditor:
    def __call__(self, what, details):
        look(what)

def usual(event, args):
    look(event)

def copies():
    copy.deepcopy([1])

stacks = []
for hook in (usual, Auditor(), lambda *anything: look(anything[0])):
    sys.addaudithook(hook)
copies()
print(len(stacks) >= 3, {Stacks().of_training(stack)[0].name for stack in stacks[:]})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "True {'copies'}"


def test_nor_is_a_callback_of_the_collector():
    stacks = []

    def timer(phase, info):
        stacks.append(own_stack())

    gc.callbacks.append(timer)
    gc.collect(0)
    gc.callbacks.remove(timer)
    assert Stacks().of_training(stacks[-1])[0].name == "test_nor_is_a_callback_of_the_collector"


def test_a_function_that_the_job_calls_answers_for_itself():
    def notify(event, args):
        return own_stack()

    def forward_hook(module, args):
        return own_stack()

    hooks = [forward_hook]
    names = [Stacks().of_training(stack)[0].name for stack in (notify(1, 2), hooks[0](id(1), 2))]
    assert names == ["notify", "forward_hook"]
