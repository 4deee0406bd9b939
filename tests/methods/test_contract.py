"""The methods through Lightning's documented features, with the rate and the budget that were applied."""

import functools
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback, LightningDataModule
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from processes import run_process
from support import METHODS, TINY, fit, quiet_trainer, same_tensors, smooth_mlp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import MART, NFGSM, SAT, TRADES, Distill, Natural
from lightning_modules.data import read_digits
from lightning_modules.methods import Optimizer, StepSchedule
from ra_blocks import RaNet, evaluate
from ra_blocks.attacks import FGSM

EPS = 0.07
REACH = dict.fromkeys(METHODS, 1) | {Natural: 0, NFGSM: 3, Distill: 2}
OWN = {SAT: {"steps": 2}, TRADES: {"steps": 2, "beta": 2.0}, MART: {"steps": 2, "beta": 3.0}}
ADAMW = functools.partial(torch.optim.AdamW, lr=0.004)
HALVING = functools.partial(StepLR, step_size=1, gamma=0.5)

each_method = pytest.mark.parametrize("method", REACH, ids=lambda method: method.__name__)


@pytest.fixture
def method():
    """One is enough for a feature that `Method` alone takes part in."""
    return TRADES


class Digits(LightningDataModule):
    def __init__(self, batch_size: int = 16, seed: int = 99):
        super().__init__()
        self.save_hyperparameters()
        split = read_digits().test
        self.tensors = split[:32], split.labels[:32]

    def train_dataloader(self):
        return DataLoader(TensorDataset(*self.tensors), batch_size=self.hparams.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Applied(Callback):
    """The rate at each update, and how far the images that the loss saw lay from the clean ones."""

    def __init__(self):
        self.rates, self.reach = [], 0.0

    def on_train_start(self, trainer, module):
        trainer.optimizers[0].register_step_post_hook(
            lambda o, *_: self.rates.append(o.param_groups[0]["lr"])
        )

        def watched(model, images, adversarial, labels):
            self.reach = max(self.reach, (adversarial - images).abs().max().item())
            return type(module).loss(module, model, images, adversarial, labels)

        module.loss = watched

    def check(self, method, rates):
        assert self.rates == pytest.approx(rates)
        assert self.reach == pytest.approx(REACH[method] * EPS, rel=0.03)


def build(method, model=None, **options):
    return method(model or smooth_mlp(), eps=EPS, seed=0, **OWN.get(method, {}) | options)


@each_method
def test_fit_validate_test_and_predict(method, trained):
    module, data = build(method, trained, optimizer=ADAMW, schedule=HALVING), Digits()
    trainer = fit(module, data, max_epochs=2, callbacks=[applied := Applied()], num_sanity_val_steps=1)
    applied.check(method, [0.004, 0.004, 0.002, 0.002])
    expected = evaluate(trained, *data.tensors, eps=EPS, suite="pgd", steps=10)
    for split, run in (("val", trainer.validate), ("test", trainer.test)):
        assert run(module, data, verbose=False) == [
            {
                f"{split}_clean_accuracy": expected.clean_accuracy,
                f"{split}_robust_accuracy": expected.robust_accuracy,
            }
        ]
    torch.testing.assert_close(torch.cat(trainer.predict(module, data)), trained(data.tensors[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": ADAMW, "schedule": HALVING},
        {
            "optimizer": Optimizer(name="lamb", lr=0.004, layer_decay=1),
            "schedule": StepSchedule(milestones=[0.5], factor=0.5),
        },
    ],
    ids=["theirs", "ours"],
)
@each_method
def test_resuming_from_a_model_checkpoint_is_exact(method, options):
    whole, resumed = build(method, **options), build(method, smooth_mlp(seed=1), **options)
    fit(whole, Digits(), max_epochs=2, callbacks=[callbacks.ModelCheckpoint("c", "{epoch}", save_top_k=-1)])
    fit(resumed, Digits(), max_epochs=2, ckpt_path="c/epoch=0.ckpt", callbacks=[applied := Applied()])
    applied.check(method, [0.002, 0.002])
    assert same_tensors(whole.state_dict(), resumed.state_dict())


@each_method
def test_the_best_checkpoint_comes_back_with_its_settings(method):
    options = {"optimizer": ADAMW, "schedule": HALVING, "validation_attack": FGSM(EPS)}
    module = build(method, RaNet(TINY, drop_rate=0.25), label_smoothing=0.1, **options)
    best = callbacks.ModelCheckpoint(monitor=module.monitor, mode="max")
    trainer = fit(module, Digits(), max_epochs=2, callbacks=[best])
    back = method.load_from_checkpoint(best.best_model_path)
    assert (back.label_smoothing, back.seed, back.model.head.drop.p) == (0.1, 0, 0.25)
    assert all(getattr(back, name) == value for name, value in OWN.get(method, {}).items())
    for scores in (
        trainer.validate(back, Digits(), verbose=False),
        trainer.validate(module, Digits(), ckpt_path="best", verbose=False),
    ):
        assert scores[0][module.monitor] == best.best_model_score
    fit(back, Digits(), max_epochs=2, callbacks=[applied := Applied()])
    applied.check(method, [0.004, 0.004, 0.002, 0.002])


def test_early_stopping(method):
    module = build(method, optimizer=ADAMW)
    stop = callbacks.EarlyStopping(module.monitor, min_delta=2, patience=2, mode="max")
    fit(module, Digits(), max_epochs=9, callbacks=[stop, applied := Applied()])
    applied.check(method, [0.004] * 6)


def test_tensorboard_shows_the_rate_that_was_applied_and_the_budget(method):
    module = build(method, schedule=StepSchedule(milestones=[0.25, 0.5], factor=0.5))
    listed = [callbacks.LearningRateMonitor("step"), applied := Applied()]
    fit(
        module,
        Digits(),
        max_epochs=2,
        logger=TensorBoardLogger("tb", "", ""),
        log_every_n_steps=1,
        callbacks=listed,
    )
    applied.check(method, [0.1, 0.05, 0.025, 0.025])
    events = EventAccumulator("tb").Reload()
    assert [event.value for event in events.Scalars("lr-SGD/pg1")] == pytest.approx(applied.rates)
    assert [event.value for event in events.Scalars("lr")] == pytest.approx([0.05, 0.025])
    assert len(events.Scalars("val_robust_accuracy")) == 2
    assert yaml.safe_load(Path("tb/hparams.yaml").read_text().replace("!!python/tuple", ""))["eps"] == EPS


@pytest.mark.parametrize("optimizer", [None, ADAMW], ids=["ours", "theirs"])
def test_the_tuner_tries_its_own_rates_and_its_choice_is_used(method, optimizer):
    module, tried = build(method, optimizer=optimizer, schedule=StepSchedule(milestones=[])), []
    module.on_before_optimizer_step = lambda o: tried.append(o.param_groups[0]["lr"])
    trainer = quiet_trainer(max_epochs=9, callbacks=[applied := Applied()])
    finder = Tuner(trainer).lr_find(
        module, datamodule=Digits(), min_lr=1e-4, max_lr=0.1, num_training=15, early_stop_threshold=None
    )
    assert tried == pytest.approx(finder.results["lr"]) and tried[-1] > 100 * tried[0]
    trainer.fit(module, Digits())
    applied.check(method, [finder.suggestion()] * 18)
    trainer.save_checkpoint("tuned.ckpt")
    assert method.load_from_checkpoint("tuned.ckpt", model=smooth_mlp()).lr == finder.suggestion()


def test_the_tuner_scales_the_batch(method):
    trainer, data = quiet_trainer(callbacks=[applied := Applied()]), Digits(2)
    Tuner(trainer).scale_batch_size(
        module := build(method, optimizer=ADAMW), datamodule=data, steps_per_trial=1, max_trials=2
    )
    applied.rates.clear()
    trainer.fit(module, data)
    assert data.hparams.batch_size > 2 and set(applied.rates) == {0.004}


TOP_LEVEL = (
    "--optimizer=AdamW --optimizer.lr=0.004 --lr_scheduler=StepLR "
    "--lr_scheduler.step_size=1 --lr_scheduler.gamma=0.5"
)
INJECTED = (
    "--model.optimizer=torch.optim.AdamW --model.optimizer.lr=0.004 "
    "--model.schedule=torch.optim.lr_scheduler.StepLR --model.schedule.step_size=1 "
    "--model.schedule.gamma=0.5"
)


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        pytest.param(TRADES, TOP_LEVEL, id="top-level"),
        *(pytest.param(method, INJECTED, id=method.__name__) for method in REACH),
    ],
)
def test_lightning_cli(method, flags, monkeypatch):
    network = "--model.model=ra_blocks.RaNet --model.model.spec=ra_wrn_tiny --model.model.in_chans=1"
    monkeypatch.setattr(sys, "argv", ["cli"])
    defaults = {
        "max_epochs": 2,
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "callbacks": [applied := Applied()],
    }
    own = [f"--model.{name}={value}" for name, value in OWN.get(method, {}).items()]
    cli = LightningCLI(
        method,
        Digits,
        trainer_defaults=defaults,
        args=["fit", *network.split(), f"--model.eps={EPS}", *own, *flags.split()],
    )
    applied.check(method, [0.004, 0.004, 0.002, 0.002])
    back = method.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert back.eps == EPS and same_tensors(back.state_dict(), cli.model.state_dict())


def _odd_loaders():
    """Of 11 images and of 1, so that Lightning's sampler repeats one of each."""
    images, labels = Digits().tensors
    return [DataLoader(TensorDataset(images[:count], labels[:count]), 4) for count in (11, 1)]


def test_two_processes_under_lightnings_own_launcher(tmp_path):
    run_process(sys.executable, __file__, cwd=tmp_path)
    (applied, weights, scores), (_, other_weights, other_scores) = (torch.load(f"rank{n}.pt") for n in (0, 1))
    vars(watch := Applied()).update(applied)
    watch.check(TRADES, [0.004, 0.002])
    assert same_tensors(weights, other_weights) and scores == other_scores
    (alone := build(TRADES)).load_state_dict(weights)
    assert scores == quiet_trainer().test(alone, _odd_loaders(), verbose=False)


if __name__ == "__main__":
    module, watch = build(TRADES, optimizer=ADAMW, schedule=HALVING), Applied()
    two = {"devices": 2, "strategy": "ddp", "enable_checkpointing": False}
    done = fit(module, Digits(), max_epochs=2, callbacks=[watch], **two)
    scores = done.test(module, _odd_loaders(), verbose=False)
    found = {"rates": watch.rates, "reach": watch.reach}, module.state_dict(), scores
    torch.save(found, f"rank{done.global_rank}.pt")
