"""Subclasses of our methods, with the habits of ordinary LightningModules."""

import sys
from pathlib import Path

import pytest
import timm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from omegaconf import OmegaConf
from processes import run_process
from support import TINY, fit, quiet_trainer, same_tensors, smooth_mlp
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import SAT, Natural
from lightning_modules.callbacks import BestAndLast, WeightAveraging
from ra_blocks import InputError, RaNet, load_model


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:96] for tensor in digit_batch)), 16)


def reloaded(module, loader, **options):
    fit(module, loader, limit_train_batches=1).save_checkpoint("saved.ckpt")
    return type(module).load_from_checkpoint("saved.ckpt", **options)


class Converts(Natural):
    def __init__(self, eps=8, root=Path(), **options):
        eps, self.alpha, self.root = eps / 255, options.pop("alpha", 1), root
        super().__init__(smooth_mlp(), eps=eps, seed=torch.initial_seed(), **options)


def test_arguments_are_saved_as_they_were_given(loader):
    back = reloaded(Converts(4, Path("here"), alpha=3), loader)
    assert (back.eps, back.alpha, back.root) == (4 / 255, 3, Path("here"))


class Keeps(Natural):
    def __init__(self, learning_rate=0.1, token=""):
        super().__init__(smooth_mlp())
        self.save_hyperparameters(ignore="token")


def test_their_hyperparameters_are_theirs_to_change_and_to_leave_out(loader):
    module = Keeps(token="a secret")
    module.hparams.learning_rate = 0.003
    assert reloaded(module, loader).hparams.learning_rate == 0.003
    assert b"a secret" not in Path("saved.ckpt").read_bytes()


class Configured(Natural):
    def __init__(self, cfg):
        super().__init__(smooth_mlp(), eps=cfg.attack.eps)


def test_a_config_as_an_argument(loader):
    assert (
        reloaded(Configured(OmegaConf.create({"attack": {"eps": "${budget}"}, "budget": 0.02})), loader).eps
        == 0.02
    )
    with pytest.raises(InputError, match="Pass cfg="):
        reloaded(Configured(OmegaConf.create({"attack": {"eps": 0.02}, "unused": "???"})), loader)


def test_a_checkpoint_hook_that_forgets_super_still_keeps_the_budget(loader):
    class Forgets(SAT):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 1

    back = reloaded(Forgets(smooth_mlp(), eps=0.02, steps=1), loader, model=smooth_mlp())
    assert (back.eps, back.steps) == (0.02, 1)


@pytest.mark.parametrize(("name", "text"), [("h.yaml", "eps: 0.25"), ("h.csv", "key,value\neps,0.25")])
def test_a_file_of_hyperparameters(loader, name, text):
    with pytest.raises(FileNotFoundError, match="hparams_file"):
        reloaded(Natural(RaNet(TINY)), loader, hparams_file=name)
    Path(name).write_text(text)
    assert reloaded(Natural(RaNet(TINY)), loader, hparams_file=name).eps == 0.25


def test_a_network_that_is_replaced_is_the_one_scored_and_saved(loader, trained):
    module = Natural(smooth_mlp(), lr=0)
    module.model = trained
    (trainer := quiet_trainer(callbacks=[BestAndLast("c")])).fit(module, loader, loader)
    assert trainer.callback_metrics["val_clean_accuracy"] > 0.8
    assert same_tensors(load_model("c/last.ckpt", into=smooth_mlp()).state_dict(), trained.state_dict())


@pytest.mark.parametrize(
    "network",
    [smooth_mlp, lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(10))],
    ids=["copied", "swapped"],
)
def test_an_average_is_dropped_once_other_weights_are_loaded(loader, network):
    module = Natural(network(), optimizer=torch.optim.Adam, lr=0.03)
    trainer = fit(module, loader, max_epochs=4, callbacks=[WeightAveraging(0.5)], enable_checkpointing=False)
    assert trainer.validate(module, loader, verbose=False)[0]["val_clean_accuracy"] > 0.6
    module.load_state_dict({name: -tensor.flip(0) for name, tensor in module.state_dict().items()})
    assert trainer.validate(module, loader, verbose=False)[0]["val_clean_accuracy"] < 0.3


def test_a_softmax_in_forward_and_a_hook_that_forgets_super_work(loader):
    class Habits(Natural):
        def forward(self, images):
            return self.model(images).softmax(1)

        def on_validation_epoch_end(self):
            pass

    (trainer := quiet_trainer()).fit(module := Habits(smooth_mlp()), loader, loader)
    assert "val_robust_accuracy" in trainer.callback_metrics
    torch.testing.assert_close(quiet_trainer().predict(module, loader)[0], module(next(iter(loader))[0]))


def test_what_would_have_no_effect_is_refused(loader):
    class Inverts(Natural):
        def forward(self, images):
            return self.model(1 - images)

    with_loss = Natural(smooth_mlp())
    with_loss.loss = torch.nn.CrossEntropyLoss()
    for module, data, words in (
        (Inverts(smooth_mlp()), loader, "Inverts.forward ranks"),
        (with_loss, loader, "module called loss"),
        (Natural(smooth_mlp()), (batch for batch in loader), "has no length"),
        (SAT(smooth_mlp(), eps_warmup_epochs=2), loader, "eps_warmup_epochs=2 is never.*strict_settings"),
        (SAT(smooth_mlp(), awp_gamma=0.01, awp_start_epoch=1), loader, "awp_start_epoch=1 is never"),
    ):
        with pytest.raises(InputError, match=words):
            fit(module, data)
        assert module.global_step == 0
    assert fit(SAT(smooth_mlp(), steps=1, eps_warmup_epochs=5), loader, fast_dev_run=True).global_step == 1
    assert fit(SAT(smooth_mlp(), steps=1, eps_warmup_epochs=1), loader).global_step == len(loader)


def test_what_has_an_effect_is_not_refused(loader):
    class Scales(Natural):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 4 * self.lr)

    class Wraps(Natural):
        def configure_optimizers(self):
            return timm.optim.Lookahead(super().configure_optimizers())

    class Noise(torch.nn.Module):
        def forward(self, logits):
            return logits + torch.randn_like(logits)

    class Serves(Natural):
        def forward(self, request):
            return self.model(request["image"])

    class Softens(Natural):
        def forward(self, images):
            return self.model(images).softmax(1)

    for module in (
        Scales(smooth_mlp(), lr=0.01),
        Wraps(smooth_mlp(), optimizer=torch.optim.Adam, lr=0.04),
        Serves(smooth_mlp(), optimizer=torch.optim.SGD, lr=0.04),
        Softens(smooth_mlp().append(Noise()), optimizer=torch.optim.SGD, lr=0.04),
    ):
        assert fit(module, loader, limit_train_batches=1).callback_metrics["lr"] == pytest.approx(0.04)


def test_max_steps_may_span_epochs_of_a_loader_without_a_length(loader):
    class Stream:
        def __iter__(self):
            yield next(iter(loader))

    late = SAT(smooth_mlp(), steps=1, awp_gamma=0.01, awp_start_epoch=1)
    assert fit(late, Stream(), max_epochs=None, max_steps=3).current_epoch > 1
    with pytest.raises(InputError, match="has no length"):
        fit(SAT(smooth_mlp(), eps_warmup_epochs=2), Stream(), max_epochs=None, max_steps=3)


def test_what_would_train_wrongly_is_refused(loader):
    network = timm.create_model("test_vit", img_size=8, patch_size=4, in_chans=1, num_classes=10)
    network.set_grad_checkpointing()
    with pytest.raises(InputError, match="gradient checkpointing"):
        fit(Natural(network, awp_gamma=0.01), loader)
    with pytest.raises(InputError, match="as under pruning"):
        fit(
            Natural(smooth_mlp()),
            loader,
            callbacks=[WeightAveraging(), ModelPruning("l1_unstructured")],
            max_epochs=2,
        )


def test_the_best_checkpoint_is_the_one_that_was_scored(loader):
    with pytest.raises(InputError, match="mode='min'"):
        BestAndLast("c", monitor="train_loss")
    fit(
        Natural(smooth_mlp()),
        loader,
        max_epochs=3,
        callbacks=[lowest := BestAndLast("c", monitor="train_loss", mode="min")],
    )
    assert lowest.best_epoch == 2

    theirs, ours = ModelCheckpoint(monitor="val_clean_accuracy", mode="max"), BestAndLast("d")
    quiet_trainer(val_check_interval=4, callbacks=[theirs, ours]).fit(Natural(smooth_mlp()), loader, loader)
    assert [torch.load(each.best_model_path)["global_step"] for each in (theirs, ours)] == [4, 4]

    before = Path("d/best.ckpt").read_bytes()
    quiet_trainer(fast_dev_run=True, callbacks=[BestAndLast("d")]).fit(Natural(smooth_mlp()), loader, loader)
    assert Path("d/best.ckpt").read_bytes() == before


SPAWNED = """import lightning, torch
from lightning_modules import Natural
from lightning_modules.callbacks import BestAndLast
if __name__ == "__main__":
    loader, best = torch.utils.data.DataLoader([(torch.rand(4), 1)] * 4), BestAndLast("c")
    two = dict(accelerator="cpu", devices=2, strategy="ddp_fork")
    trainer = lightning.Trainer(max_epochs=1, callbacks=[best], **two)
    trainer.fit(Natural(torch.nn.Linear(4, 2)), loader, loader)
    print(best.best_model_path)"""


def test_started_processes_hand_the_best_checkpoint_back(tmp_path):
    assert run_process(sys.executable, "-c", SPAWNED, cwd=tmp_path).stdout.endswith("c/best.ckpt\n")


def test_validation_attacks_in_the_runs_bfloat16_and_finds_what_float32_does(loader, trained):
    seen = set()
    trained.register_forward_hook(lambda _, given, logits: seen.add((given[0].requires_grad, logits.dtype)))
    exact, rounded = (
        quiet_trainer(precision=precision).validate(SAT(trained, eps=0.1, seed=0), loader, verbose=False)[0]
        for precision in ("32-true", "bf16-mixed")
    )
    assert (True, torch.bfloat16) in seen and (False, torch.bfloat16) not in seen
    assert 0.1 < exact["val_robust_accuracy"] < exact["val_clean_accuracy"] == rounded["val_clean_accuracy"]
    assert rounded["val_robust_accuracy"] == pytest.approx(exact["val_robust_accuracy"], abs=0.01)


def test_half_precision_images_are_validated(loader, trained):
    images, labels = loader.dataset.tensors
    halves = DataLoader(TensorDataset(images.bfloat16(), labels), 32)
    assert (
        quiet_trainer(precision="bf16-mixed").validate(SAT(trained), halves, verbose=False)[0][
            "val_clean_accuracy"
        ]
        > 0.8
    )
