"""Our attacks, callbacks and metrics in a LightningModule that is not ours."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from sklearn.metrics import recall_score
from support import quiet_trainer, same_tensors, smooth_mlp
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

from lightning_modules import SAT, Natural
from lightning_modules.callbacks import BestAndLast, CollapseGuard, RobustValidation, Speed, WeightAveraging
from lightning_modules.metrics import RobustAccuracy, WorstClassAccuracy
from ra_blocks import InputError, evaluate, load_model
from ra_blocks.attacks import FGSM, PGD, trades_loss

ATTACK = PGD(0.1, steps=10, early_stop=True)


class Theirs(lightning.LightningModule):
    def __init__(self, network=None):
        super().__init__()
        self.net = network or smooth_mlp()

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.seen = self.net[1].weight.clone()

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:96] for tensor in digit_batch)), 32)


@pytest.mark.parametrize("split", ["val", "test"])
def test_validation_under_attack_gives_evaluates_accuracies(trained, loader, split):
    listed = [RobustValidation(ATTACK), RobustValidation(FGSM(0.3), name="fgsm", network="net")]
    trainer = quiet_trainer(callbacks=listed)
    (scores,) = (trainer.validate if split == "val" else trainer.test)(Theirs(trained), loader, verbose=False)
    expected = evaluate(trained, loader, eps=0.1, suite="pgd", steps=10)
    answers = expected.labels.where(expected.robust, -1)
    recalls = recall_score(expected.labels, answers, average=None, labels=expected.labels.unique())
    found = [scores[f"{split}_{name}_accuracy"] for name in ("clean", "robust", "robust_worst_class")]
    assert found == pytest.approx([expected.clean_accuracy, expected.robust_accuracy, recalls.min()])
    assert scores[f"{split}_fgsm_accuracy"] < expected.robust_accuracy


def test_a_normalising_loader_keeps_the_budget_in_pixels(trained, loader):
    images, labels = loader.dataset.tensors
    inside = torch.nn.Sequential(trained)
    inside.register_forward_pre_hook(lambda _, given: given[0] * 0.25 + 0.5)
    normalized = (images - 0.5) / 0.25
    attacked = FGSM(0.1).normalized([0.5], [0.25])(inside, normalized, labels)
    torch.testing.assert_close(attacked * 0.25 + 0.5, FGSM(0.1)(trained, images, labels))
    module = Theirs(trained)
    module.forward, callback = inside.__call__, RobustValidation(FGSM(0.1).normalized(0.5, 0.25))
    (scores,) = quiet_trainer(callbacks=[callback]).validate(
        module, DataLoader(TensorDataset(normalized, labels), 32), verbose=False
    )
    assert scores["val_robust_accuracy"] == pytest.approx(
        (inside(attacked).argmax(1) == labels).float().mean()
    )


def test_a_second_attack_beside_a_methods_own(trained, loader):
    trainer = quiet_trainer(callbacks=[RobustValidation(ATTACK, name="again")])
    (scores,) = trainer.validate(SAT(trained, eps=0.1, seed=0), loader, verbose=False)
    assert scores["val_again_accuracy"] == scores["val_robust_accuracy"]


def test_our_attack_and_loss_repeat_under_seed_everything(loader):
    class Trades(Theirs):
        def training_step(self, batch, index):
            attacked = PGD(0.1, steps=2, loss="kl", start="gaussian")(self, *batch)
            return trades_loss(self(batch[0]), self(attacked), batch[1])

    def run(seed):
        module = Trades()
        lightning.seed_everything(seed, verbose=False)
        quiet_trainer(max_epochs=2).fit(module, loader)
        return module.state_dict()

    assert same_tensors(run(1), run(1)) and not same_tensors(run(1), run(2))


def test_averaging_and_checkpoints_work_as_on_a_method(loader):
    def run(module, epochs, folder, **options):
        listed = [WeightAveraging(0.7, warmup=0), BestAndLast(folder)]
        listed += [RobustValidation(ATTACK)] * isinstance(module, Theirs)
        quiet_trainer(max_epochs=epochs, callbacks=listed).fit(module, loader, loader, **options)
        return module

    ours = run(Natural(smooth_mlp(), optimizer=torch.optim.Adam, lr=0.01), 3, "ours")
    run(Theirs(), 1, "theirs")
    theirs = run(Theirs(), 3, "theirs", ckpt_path="theirs/last.ckpt")
    assert same_tensors(theirs.net.state_dict(), ours.model.state_dict())
    assert torch.equal(theirs.seen, ours.scored_model[1].weight)
    for weights in ("averaged", "live"):
        expected = load_model("ours/last.ckpt", into=smooth_mlp(), weights=weights)
        back = load_model("theirs/last.ckpt", into=Theirs(), weights=weights)
        assert same_tensors(back.net.state_dict(), expected.state_dict())
    quiet_trainer(callbacks=[WeightAveraging()]).test(
        fresh := Theirs(), loader, ckpt_path="theirs/last.ckpt", verbose=False
    )
    assert torch.equal(fresh.seen, theirs.seen)


def test_lightnings_checkpoint_can_monitor_the_callback(loader):
    best = ModelCheckpoint(monitor="val_robust_accuracy", mode="max")
    quiet_trainer(max_epochs=2, callbacks=[best, RobustValidation(ATTACK), WeightAveraging(warmup=0)]).fit(
        Theirs(), loader, loader
    )
    expected = evaluate(
        load_model(best.best_model_path, into=Theirs()), loader, eps=0.1, suite="pgd", steps=10
    )
    assert best.best_model_score == pytest.approx(expected.robust_accuracy)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda: BestAndLast("c"), "Pass monitor="),
        (Speed, "needs one of our methods"),
        (CollapseGuard, "needs one of"),
    ],
)
def test_what_cannot_work_there_is_refused_by_name(loader, callback, message):
    with pytest.raises(InputError, match=message):
        quiet_trainer(callbacks=[callback()]).fit(Theirs(), loader, loader)


def test_the_metrics_over_uneven_batches():
    torch.manual_seed(0)
    labels, clean = torch.tensor([0, 2, 5])[torch.randint(3, (100,))], torch.randn(100, 6)
    clean[torch.arange(100), labels] += 2
    attacked = clean + torch.randn(100, 6)
    attacked[0] = torch.nan
    metrics = MetricCollection([RobustAccuracy(), WorstClassAccuracy()])
    for rows in torch.arange(100).split([1, 60, 39]):
        metrics.update(attacked[rows], labels[rows], clean_preds=clean[rows])
    answers = attacked.argmax(1).where((clean.argmax(1) == labels) & (torch.arange(100) > 0), -1)
    assert {name: float(value) for name, value in metrics.compute().items()} == pytest.approx(
        {
            "RobustAccuracy": (answers == labels).float().mean().item(),
            "WorstClassAccuracy": recall_score(labels, answers, average=None, labels=[0, 2, 5]).min(),
        }
    )


@pytest.mark.parametrize("is_ours", [True, False])
def test_after_a_fit_every_way_out_gives_what_was_validated(is_ours, loader):
    def build():
        return Natural(smooth_mlp(), optimizer=torch.optim.Adam) if is_ours else Theirs()

    def fitted(module, *callbacks):
        (trainer := quiet_trainer(callbacks=callbacks)).fit(module, loader, loader)
        return trainer

    seen, images = [], loader.dataset.tensors[0]
    watching = LambdaCallback(on_validation_batch_end=lambda _, module, *__: seen.append(module(images)))
    slim = ModelCheckpoint("c", "slim", save_weights_only=True)
    fitted(module := build(), WeightAveraging(warmup=0), watching, slim).save_checkpoint("whole.ckpt")
    given = {"model" if is_ours else "network": smooth_mlp()}
    ways = [module, torch.export.export(module, (images,)).module(), module.to_torchscript()]
    for path in ("whole.ckpt", "c/slim.ckpt"):
        ways += [type(module).load_from_checkpoint(path, **copy.deepcopy(given))]
        ways += [load_model(path, into=smooth_mlp() if is_ours else Theirs())]
    for way in ways:
        torch.testing.assert_close(way(images), seen[-1], atol=0, rtol=0)

    fitted(plain := build())
    assert not torch.allclose(plain(images), seen[-1])
    fitted(plain)
    fitted(module, WeightAveraging(decay=0))
    torch.testing.assert_close(module(images), plain(images))  # It went on from the live weights.


def test_a_fit_that_is_cut_short_leaves_a_module_whose_state_is_its_own(loader):
    def fail(*_):
        raise ZeroDivisionError

    module, listed = Theirs(), [WeightAveraging(warmup=0), LambdaCallback(on_train_epoch_end=fail)]
    with pytest.raises(ZeroDivisionError):
        quiet_trainer(callbacks=listed).fit(module, loader)
    module.load_state_dict(Theirs().state_dict())
    assert same_tensors(module.state_dict(), Theirs().state_dict())
