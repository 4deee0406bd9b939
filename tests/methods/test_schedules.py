import pytest
import torch
from support import TINY
from torch.optim import lr_scheduler

from lightning_modules.methods import CosineSchedule, CyclicSchedule, Optimizer, StepSchedule
from lightning_modules.methods.schedules import ScheduledRates
from ra_blocks import RaNet


@pytest.mark.parametrize(
    ("ours", "theirs", "momentum"),
    [
        (StepSchedule(milestones=[0.3, 0.973684]), lambda o: lr_scheduler.MultiStepLR(o, [114, 370]), 0.9),
        (CyclicSchedule(), lambda o: lr_scheduler.CyclicLR(o, 0, 0.2, 190), 0.9),
        (CosineSchedule(warmup=0), lambda o: lr_scheduler.CosineAnnealingLR(o, 380), 0.9),
        (
            CosineSchedule(warmup=0.025, end=4e-6, momentum_dip=0.1, per_epoch=True),
            lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=380, pct_start=0.025),
            0.95,
        ),
    ],
)
def test_schedules_match_pytorchs(ours, theirs, momentum):
    settings, model = Optimizer(lr=0.2, momentum=momentum), torch.nn.Linear(1, 1)
    optimizer, reference = settings.build(model), settings.build(model)
    rates, scheduler = ScheduledRates(optimizer, ours), theirs(reference)
    for epoch in range(379):
        rates.apply(epoch, 380)
        for key in ("lr", "momentum"):
            assert optimizer.param_groups[0][key] == pytest.approx(reference.param_groups[0][key], abs=1e-9)
        reference.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("weights", [True, False, False, False]),
        ("all_but_norms", [True, True, True, False]),
        ("all", [True] * 4),
    ],
)
def test_what_weight_decay_spares(decay, expected):
    model = RaNet(TINY.replace(activation="psilu"))
    rates = {
        p: group["weight_decay"]
        for group in Optimizer(decay_on=decay).build(model).param_groups
        for p in group["params"]
    }
    kinds = [model.head.fc.weight, model.head.fc.bias, model.norm[1].alpha, model.norm[0].weight]
    assert [rates[p] > 0 for p in kinds] == expected and len(rates) == len(list(model.parameters()))
