"""A network that was trained behind a normalising loader is normalised once, however it is evaluated."""

import lightning
import pytest
import torch
from support import TINY, quiet_trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import SAT, Natural
from lightning_modules.callbacks import RobustValidation
from ra_blocks import InputError, RaNet, evaluate, export_model, load_model
from ra_blocks.attacks import FGSM

NORMALISING = TINY.replace(mean=[0.5], std=[0.2])
STATISTICS = {"mean": 0.3, "std": 0.1}
PIXELS = torch.rand(8, 1, 8, 8, generator=torch.Generator().manual_seed(0))
NORMALISED = (PIXELS - 0.3) / 0.1


class Theirs(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images)

    def validation_step(self, batch, index):
        pass

    training_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def save(module, *callbacks):
    trainer = quiet_trainer(callbacks=callbacks)
    trainer.validate(module, DataLoader(TensorDataset(NORMALISED, torch.arange(8)), 8), verbose=False)
    trainer.save_checkpoint("saved.ckpt")
    return module.eval()(NORMALISED)


def seen_by(layer, model, **statistics):
    """The first image that reaches `layer` when `model` is evaluated on the loader's."""
    seen = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        evaluate(model, NORMALISED, torch.arange(8), suite=FGSM(0.1), checks="none", **statistics)
    return next(images[0] for images in seen if images.shape[1:] == PIXELS.shape[1:])


def test_their_checkpoint_records_what_the_attack_was_told(trained):
    logits = save(Theirs(trained), RobustValidation(FGSM(0.1).normalized(**STATISTICS)))
    loaded = load_model("saved.ckpt", into=Theirs(trained))
    torch.testing.assert_close(loaded(PIXELS), logits)
    torch.testing.assert_close(seen_by(trained, loaded, **STATISTICS), NORMALISED[0])


def test_recorded_statistics_replace_those_assumed_for_a_known_layout():
    from torchvision.models.resnet import BasicBlock, ResNet

    network = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)
    network.conv1 = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    logits = save(Theirs(network), RobustValidation(FGSM(0.1).normalized(**STATISTICS)))
    torch.testing.assert_close(load_model("saved.ckpt")(PIXELS), logits, atol=1e-4, rtol=1e-4)


def test_a_network_that_normalises_inside_is_given_pixels():
    def trained(images, **statistics):
        torch.manual_seed(0)
        method = SAT(RaNet(NORMALISING), eps=0.1, steps=1, **statistics)
        loader = DataLoader(TensorDataset(images, torch.arange(8)), 8)
        (trainer := quiet_trainer()).fit(method, loader, loader)
        trainer.save_checkpoint("saved.ckpt")
        return method.eval(), trainer.predict(method, loader)[0]

    (_, expected), (method, predicted) = trained(PIXELS), trained(NORMALISED, **STATISTICS)
    export_model(method, "export")
    of_pixels = load_model("saved.ckpt"), load_model("export")
    of_loader = method, torch.jit.script(method), SAT.load_from_checkpoint("saved.ckpt").eval()
    for logits in (
        predicted,
        *(each(PIXELS) for each in of_pixels),
        *(each(NORMALISED) for each in of_loader),
    ):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_weights_that_were_trained_behind_two_normalisations_keep_both():
    save(method := Natural(RaNet(NORMALISING), **STATISTICS))
    content = torch.load("saved.ckpt")
    content["ra_blocks"]["loader"] = {"mean": [0.3], "std": [0.1]}  # As release 0.2 recorded them.
    torch.save(content, "saved.ckpt")
    expected = method.model(NORMALISED)
    torch.testing.assert_close(save(Natural.load_from_checkpoint("saved.ckpt")), expected)
    torch.testing.assert_close(load_model("saved.ckpt")(PIXELS), expected)


def test_their_module_is_validated_on_pixels_and_not_trained_on_what_was_normalised_twice():
    module, callback = Theirs(RaNet(NORMALISING).eval()), RobustValidation(FGSM(0).normalized(**STATISTICS))
    loader = DataLoader(TensorDataset(NORMALISED, module(PIXELS).argmax(1)), 8)
    assert quiet_trainer(callbacks=[callback]).validate(module, loader)[0]["val_robust_accuracy"] == 1
    with pytest.raises(InputError, match="would do that twice"):
        quiet_trainer(callbacks=[callback]).fit(module, loader, loader)
