"""A network that was trained behind a normalising loader is normalised once, however it is evaluated."""

import lightning
import torch
from support import TINY, quiet_trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import Natural
from lightning_modules.callbacks import RobustValidation
from ra_blocks import Classifier, RaNet, evaluate, export_model, load_model
from ra_blocks.attacks import FGSM
from ra_blocks.layers import Normalize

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


def save(module, *callbacks):
    trainer = quiet_trainer(callbacks=callbacks)
    trainer.validate(module, DataLoader(TensorDataset(NORMALISED, torch.arange(8)), 8), verbose=False)
    trainer.save_checkpoint("saved.ckpt")
    return module.eval()(NORMALISED)


def seen_by(layer, model, **statistics):
    """The first image that reaches `layer` when `model` is evaluated on the loader's, and the warnings."""
    seen = []
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        result = evaluate(model, NORMALISED, torch.arange(8), suite=FGSM(0.1), checks="none", **statistics)
    return seen[0][0], [warning for warning in result.warnings if "twice" in warning]


def test_their_checkpoint_records_what_the_attack_was_told(trained):
    logits = save(Theirs(trained), RobustValidation(FGSM(0.1).normalized(**STATISTICS)))
    loaded = load_model("saved.ckpt", into=Theirs(trained))
    torch.testing.assert_close(loaded(PIXELS), logits)
    image, warnings = seen_by(trained, loaded, **STATISTICS)
    torch.testing.assert_close(image, NORMALISED[0])
    assert warnings == []


def test_recorded_statistics_replace_those_assumed_for_a_known_layout():
    from torchvision.models.resnet import BasicBlock, ResNet

    network = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)
    network.conv1 = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    logits = save(Theirs(network), RobustValidation(FGSM(0.1).normalized(**STATISTICS)))
    torch.testing.assert_close(load_model("saved.ckpt")(PIXELS), logits, atol=1e-4, rtol=1e-4)


def test_a_network_that_absorbed_its_loaders_statistics_is_given_pixels():
    logits = save(Natural(RaNet(TINY.replace(mean=[0.5], std=[2.0])), eps=0.1, **STATISTICS))
    loaded = load_model("saved.ckpt")
    torch.testing.assert_close(loaded(PIXELS), logits)
    image, warnings = seen_by(loaded, loaded, **STATISTICS)
    torch.testing.assert_close(image, PIXELS[0])
    assert warnings == []
    export_model(loaded, "export")
    torch.testing.assert_close(load_model("export")(PIXELS), logits)


def test_other_statistics_in_front_of_a_networks_own_are_a_warning(trained):
    assert len(seen_by(trained, Classifier(trained, mean=0.5, std=0.5), **STATISTICS)[1]) == 1
    assert len(seen_by(trained, torch.nn.Sequential(Normalize([0.5], [2]), trained), **STATISTICS)[1]) == 1
    assert seen_by(trained, torch.nn.Sequential(Normalize([0], [1]), trained), **STATISTICS)[1] == []
    assert seen_by(trained, Classifier(trained), **STATISTICS)[1] == []
