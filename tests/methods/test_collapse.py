"""The collapse guard, on staged collapses and on a real one."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import Then, fit, same_tensors, smooth_mlp
from torch import nn

from lightning_modules import FGSMPGI, SAT, FastAT, Natural
from lightning_modules.callbacks import BestAndLast, CollapseGuard, TrainingCost, WeightAveraging
from lightning_modules.data import ImageData
from lightning_modules.methods import Optimizer
from ra_blocks import Result, evaluate, load_model
from ra_blocks.attacks import FGSM, Attack


def at_epoch(epoch, action):
    return LambdaCallback(on_train_epoch_start=lambda t, module: t.current_epoch == epoch and action(module))


def epoch_of(path):
    return torch.load(path, weights_only=True)["epoch"]


@pytest.mark.parametrize("collapses", [True, False])
def test_a_bad_epoch_is_no_collapse(digits, trained, caplog, collapses):
    """From epoch 3, either only the multi-step attack wins, or the network is simply bad."""

    class Overwhelming(Attack):
        def perturb(self, model, images, labels, generator):
            return 1 - images

    def turn(module):
        if collapses:
            module.validation_attack = Overwhelming(0.9)
        else:
            module.model[3].weight.data.neg_()

    module = FastAT(trained, eps=0.05, optimizer=Optimizer(lr=0))
    callbacks = [at_epoch(2, turn), CollapseGuard(), BestAndLast("c")]
    assert fit(module, ImageData(digits), max_epochs=5, callbacks=callbacks).current_epoch == 5
    assert ("collapsed in epoch 3" in caplog.text) == collapses and epoch_of("c/best.ckpt") == 0


@pytest.fixture(scope="module")
def natural(digits):
    fit(
        Natural(model := smooth_mlp(), optimizer=Optimizer(name="adamw", lr=0.03)),
        ImageData(digits),
        max_epochs=5,
    )
    return model


def masked(natural):
    """Weights whose huge logits leave the cross-entropy no gradient."""
    return {
        name: value * (1e6 if name.startswith("3") else 1) for name, value in natural.state_dict().items()
    }


@pytest.mark.parametrize("kind", [FastAT, FGSMPGI])
@pytest.mark.parametrize("recover", [True, False])
def test_a_collapse_goes_back_and_takes_more_steps_unless_it_is_only_marked(
    digits, trained, natural, kind, recover
):
    sound, data = copy.deepcopy(trained.state_dict()), ImageData(digits, train_size=256)
    turn = at_epoch(2, lambda module: module.model.load_state_dict(masked(natural)))
    guard, cost = CollapseGuard(recover=recover), TrainingCost()
    module = kind(trained, eps=0.17, optimizer=Optimizer(lr=0))
    assert fit(module, data, max_epochs=10, callbacks=[turn, cost, guard]).current_epoch == 10
    assert "collapsed in epoch 3" in guard.message and len(guard.events) == recover
    assert same_tensors(trained.state_dict(), sound if recover else masked(natural))
    # A tenth of the run has five steps, of two passes each, in place of one.
    assert cost.passes == 256 * (10 * (5 if kind is FastAT else 8) + recover * 4 * 2)
    assert module.recovery_steps == 0


def test_a_collapse_after_the_last_probe_of_a_short_run_is_undone(digits, trained, natural):
    def turn(trainer, module, *_):
        if trainer.global_step == 120:
            module.model.load_state_dict(masked(natural))

    sound, module = copy.deepcopy(trained.state_dict()), FastAT(trained, eps=0.17, optimizer=Optimizer(lr=0))
    callbacks = [LambdaCallback(on_train_batch_end=turn), guard := CollapseGuard(0.35), BestAndLast("c")]
    fit(module, ImageData(digits, batch_size=10), callbacks=callbacks)
    assert "collapsed in epoch 1" in guard.message
    assert same_tensors(load_model("c/best.ckpt", into=smooth_mlp()).state_dict(), sound)


def test_a_method_of_many_steps_keeps_its_attack(digits, natural):
    (model := smooth_mlp()).load_state_dict(masked(natural))
    fit(
        SAT(model, eps=0.3, optimizer=Optimizer(lr=0)),
        ImageData(digits),
        callbacks=[guard := CollapseGuard()],
    )
    assert not guard.events


def test_the_average_goes_back_too(digits, trained, natural):
    sound = copy.deepcopy(trained.state_dict())
    turn = at_epoch(3, lambda module: module.model.load_state_dict(masked(natural)))
    module, data = FastAT(trained, eps=0.17, optimizer=Optimizer(lr=0)), ImageData(digits, batch_size=32)
    fit(module, data, max_epochs=4, callbacks=[turn, guard := CollapseGuard(), WeightAveraging(0.5)])
    assert "went back to those of step 101" in guard.events[0]
    torch.testing.assert_close(module.scored_model.state_dict(), sound)


@pytest.mark.parametrize("samples", [64, 0])
def test_a_collapse_that_passes_pgd_is_not_the_best(digits, trained, natural, samples):
    guard, theirs = CollapseGuard(samples=samples), ModelCheckpoint("t", monitor=FastAT.monitor, mode="max")
    module = FastAT(trained, eps=0.17, optimizer=Optimizer(lr=0))
    turn = at_epoch(2, lambda module: module.model.load_state_dict(masked(natural)))
    fit(module, ImageData(digits), max_epochs=4, callbacks=[turn, guard, BestAndLast("c"), theirs])
    best = {epoch_of("c/best.ckpt"), epoch_of(theirs.best_model_path)}
    if samples:
        assert best == {0} and "under the validation attack" in guard.message
    else:
        assert (best, guard.message) == ({2}, None)


@pytest.mark.parametrize("recover", [True, False])
def test_a_network_that_is_not_robust_yet_has_not_collapsed(digits, natural, recover):
    (model := smooth_mlp()).load_state_dict(masked(natural))
    guard = CollapseGuard(recover=recover)
    fit(FastAT(model, eps=0.3, optimizer=Optimizer(lr=0)), ImageData(digits), callbacks=[guard])
    assert guard.message is None and len(guard.events) == recover
    assert not any("went back" in event for event in guard.events)


def frail(digits, *callbacks, **options):
    """Left alone, this run collapses by itself."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
    module = FastAT(model, eps=0.5, seed=0, optimizer=functools.partial(torch.optim.Adam, lr=0.01))
    data = ImageData(digits, val_size=64)
    fit(module, data, max_epochs=60, check_val_every_n_epoch=20, callbacks=callbacks, **options)
    return model.eval()


def test_a_run_that_collapses_by_itself_is_kept_from_it_and_resumes_exactly(digits, digit_batch):
    images, labels = digit_batch

    def gap(model):
        single = (model(FGSM(0.5)(model, images, labels)).argmax(1) == labels).float().mean()
        return single - evaluate(model, images, labels, eps=0.5, suite="pgd").robust_accuracy

    assert gap(frail(digits, CollapseGuard(recover=False))) > 0.4
    saving = ModelCheckpoint("c", "{epoch}", save_top_k=-1, every_n_epochs=1, save_on_train_epoch_end=True)
    whole = frail(digits, guard := CollapseGuard(), saving)
    assert gap(whole) < 0.4 and guard.events
    within = int(guard.events[0].split()[2].rstrip(":")) // 11 + 1
    resumed = frail(digits, again := CollapseGuard(), ckpt_path=f"c/epoch={within}.ckpt")
    assert same_tensors(resumed.state_dict(), whole.state_dict()) and again.events == guard.events


@pytest.mark.parametrize(("recipe", "recovers"), [("null", True), ("{published:{mine:{clean:99}}}", False)])
def test_a_result_records_a_recovery_and_marks_a_papers_collapse(ra, trained, natural, recipe, recovers):
    torch.save({"sound": trained.state_dict(), "masked": masked(natural)}, "weights.pt")
    Path("staged.py").write_text(
        "import lightning, support, torch\n"
        "def build():\n"
        "    (model := support.smooth_mlp()).load_state_dict(torch.load('weights.pt')['sound'])\n"
        "    return model\n"
        "class Turn(lightning.Callback):\n"
        "    def on_train_epoch_start(self, trainer, method):\n"
        "        if trainer.current_epoch == 1:\n"
        "            method.model.load_state_dict(torch.load('weights.pt')['masked'])\n"
    )
    command = "model=python model.file=staged.py +callbacks.turn._target_=staged.Turn method=fast_at eps=0.17"
    short = "optimizer.lr=0 trainer.max_epochs=3 eval.samples=20 eval.suite=pgd output_dir=run"
    ra("train", *command.split(), *short.split(), f"++recipe={recipe}", f"trainer.devices={1 + recovers}")
    result = Result.load("run/result.json")
    training = result.context["training"]
    assert training["epochs"] == 3 and (training["passes"] > 3 * 11 * 128 * 5) == recovers
    assert any("went back" in event for event in training["events"]) == recovers
    assert any("collapsed in epoch 2" in warning for warning in result.warnings) != recovers


def test_a_network_is_not_held_to_a_budget_that_it_is_still_warming_up_to(digits, trained):
    module = FastAT(
        Then(trained, after=lambda logits: 1e6 * logits),
        eps=0.4,
        eps_warmup_epochs=1.5,
        optimizer=Optimizer(lr=0),
    )
    fit(module, ImageData(digits), max_epochs=2, callbacks=[guard := CollapseGuard()])
    assert [event.partition(":")[0] for event in guard.events] == ["After step 22"]
