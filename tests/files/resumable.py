"""A training run with everything that makes resuming hard. As a script, it resumes each checkpoint in a folder."""

import sys
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from minigrad.optim import schedules
from tests.helpers import RULES

EPOCHS = 4


def train(rule, compiled, seed, save_to=None, save_at=None, resume_from=None):
    mg.seed(seed)
    rng = np.random.default_rng(0)
    loader = mg.data.DataLoader(rng.normal(size=(22, 5)), rng.integers(3, size=22), batch_size=6, shuffle=True)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(0.3), nn.Linear(7, 3))
    opt = rule(weight_decay=0.01, grad_clipping=optim.GradientClippingConfig.global_norm(1)).init()
    opt.add_group("*.bias", optim.SGDConfig(momentum=0.9), lr_scale=2)
    plateau = schedules.reduce_on_plateau(1.0, factor=0.5, patience=0, threshold=0.9)
    schedule = schedules.product(schedules.warmup(schedules.cosine(0.1, 20), 3), plateau)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        opt.step(schedule, model, loss.backward())
        return loss

    step = mg.jit(step) if compiled else step
    last_loss = resume_from and mg.load_checkpoint(resume_from, model=model, optimizer=opt, loader=loader)
    while loader.epoch < EPOCHS:
        for x, y in loader:
            last_loss = step(x, y).item()
            if opt.step_count == save_at:
                mg.save_checkpoint(save_to, model=model, optimizer=opt, loader=loader, extra=last_loss)
        plateau.step(last_loss)
    return model


if __name__ == "__main__":
    for rule in RULES:
        path = Path(sys.argv[1], rule.__name__)
        train(rule, sys.argv[2] == "True", seed=99, resume_from=path).save_weights(f"{path}.final")
