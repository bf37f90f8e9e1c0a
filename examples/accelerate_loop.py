"""An Accelerate loop with accumulation. Run it again with more --steps, and it resumes the same run."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from telemetry_callbacks import Telemetry

SAVE_EVERY = 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=250)
total_steps = parser.parse_args().steps

accelerator = Accelerator(gradient_accumulation_steps=2)
inputs = torch.randn(4096, 32)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=32, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

telemetry = Telemetry(total_steps=total_steps)
accelerator.register_for_checkpointing(telemetry)

with telemetry:
    step = max((int(folder.name) for folder in Path("checkpoints").glob("*")), default=0)
    if step:
        with telemetry.phase("checkpoint_restore"):
            accelerator.load_state(f"checkpoints/{step}")
    while step < total_steps:
        for features, targets in telemetry.track(loader):
            with telemetry.step(step), accelerator.accumulate(model):
                loss = torch.nn.functional.mse_loss(model(features), targets)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                telemetry.record({"loss": loss})
            if accelerator.sync_gradients:
                step += 1
                if step % SAVE_EVERY == 0:
                    with telemetry.phase("checkpoint_save"):
                        accelerator.save_state(f"checkpoints/{step}")
                if step == total_steps:
                    break
accelerator.end_training()
