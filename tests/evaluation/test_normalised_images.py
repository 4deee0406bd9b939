"""`mean` and `std` describe the loader. Whatever the network, its weights get the images that they expect."""

import copy
from collections import OrderedDict

import lightning
import pytest
import torch
from support import TINY, Then, random_images
from torch import nn
from torchvision.transforms import v2

from lightning_modules import SAT
from ra_blocks import Classifier, InputError, Normalize, RaNet, TimmClassifier, evaluate
from ra_blocks.attacks import FGSM
from ra_blocks.attacks.classifier import Statistics, expected_by, on_pixels, trained_behind

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
GIVEN = {"mean": [0.5], "std": [0.25]}
LOADER = Statistics.parse(**GIVEN)
EXAMPLE = torch.zeros(4, 1, 8, 8)


class Theirs(lightning.LightningModule):
    def __init__(self, model, teacher=None):
        super().__init__()
        self.teacher, self.model = teacher, model

    def forward(self, images):
        return self.model(images)


def inside(network):
    """`network`'s function of pixels, from a module that normalises them first."""
    rest = Then(network, before=lambda x: x * 0.5 + 0.1)
    return nn.Sequential(OrderedDict(normalize=Normalize([0.1], [0.5]), rest=rest))


def behind_the_loader(network):
    return Then(network, before=LOADER.to_pixels)


def with_torchvision(network):
    return nn.Sequential(v2.Normalize(**GIVEN), behind_the_loader(network)).eval()


def in_arithmetic(network):
    return Then(behind_the_loader(network), before=lambda x: (255 * x - 127.5) / 63.75)


FORMS = {
    "normalising inside": inside,
    "in a LightningModule": lambda m: Theirs(inside(m)),
    "in a function": lambda m: inside(m).forward,
    "after a defence": lambda m: Then(inside(m), before=lambda x: x.clamp(-0.01, 1.01)),
    "in a Classifier": lambda m: Classifier(inside(m), **GIVEN),
    "in a method": lambda m: SAT(inside(m), **GIVEN),
    "in a method for pixels": SAT,
    "with torchvision's layer": with_torchvision,
    "with torchvision's layer, traced": lambda m: torch.jit.trace(with_torchvision(m), EXAMPLE),
    "with torchvision's layer, exported": lambda m: torch.export.export(with_torchvision(m), (EXAMPLE,)),
    "in plain arithmetic": in_arithmetic,
    "frozen": lambda m: torch.jit.freeze(torch.jit.trace(inside(m).eval(), EXAMPLE)),
    "undoing the loader, traced": lambda m: torch.jit.trace(behind_the_loader(inside(m)), EXAMPLE),
    "undoing the loader with a layer": lambda m: nn.Sequential(Normalize([-2], [4]), inside(m)),
    "traced": lambda m: torch.jit.trace(inside(m), EXAMPLE),
    "exported": lambda m: torch.export.export(inside(m), (EXAMPLE,)),
    "known to take pixels": lambda m: Theirs(trained_behind(copy.deepcopy(m), None)),
    "expecting the loader's images": behind_the_loader,
    "undoing the loader itself": lambda m: behind_the_loader(inside(m)),
    "with a layer that does nothing": lambda m: nn.Sequential(Normalize([0], [1]), behind_the_loader(m)),
    "beside a teacher that normalises": lambda m: Theirs(behind_the_loader(m), teacher=inside(m)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_network_gets_the_verdicts_of_the_pixels(trained, digit_batch, form):
    pixels, labels = (tensor[:40] for tensor in digit_batch)
    options = {"suite": FGSM(0.15), "checks": "none"}
    expected = evaluate(trained, pixels, labels, **options)
    found = evaluate(FORMS[form](trained), LOADER.normalize(pixels), labels, **options, **GIVEN)
    assert torch.equal(found.clean, expected.clean) and torch.equal(found.robust, expected.robust)
    assert 0 < found.robust_accuracy < found.clean_accuracy and found.warnings == []


def test_our_networks_take_pixels():
    ours = RaNet(TINY.replace(mean=[0.3], std=[0.2]))
    for network in (ours, TimmClassifier("test_resnet"), torch.compile(ours, backend="eager")):
        assert expected_by(network, LOADER) is None and network.training


def test_taking_off_an_images_own_mean_or_a_lazy_layer_is_no_sign_of_pixels():
    centred = Then(nn.Flatten(), before=lambda x: x - x.mean((2, 3), keepdim=True))
    lazy = nn.Sequential(nn.Flatten(), nn.LazyLinear(2))
    assert expected_by(centred, LOADER) == expected_by(lazy, LOADER) == LOADER
    assert lazy(EXAMPLE).shape == (4, 2)


def test_a_network_that_was_trained_behind_a_loader_keeps_its_function():
    network, pixels = RaNet(TINY.replace(mean=[0.3], std=[0.2])).eval(), random_images(2, 1, 8, 8)
    trained_as = network(LOADER.normalize(pixels))
    trained_behind(network, LOADER)
    for model in (network, Theirs(network), on_pixels(network, LOADER)):
        assert torch.equal(on_pixels(model, LOADER)(pixels), trained_as)


def test_an_attack_normalises_once_and_refuses_to_help_train_twice(trained, digit_batch):
    (pixels, labels), attack = digit_batch, FGSM(0.1).normalized(**GIVEN)
    found = attack(inside(trained).eval(), LOADER.normalize(pixels), labels)
    torch.testing.assert_close(LOADER.to_pixels(found), FGSM(0.1)(trained, pixels, labels))
    with pytest.raises(InputError, match="twice"):
        attack(inside(trained).train(), LOADER.normalize(pixels), labels)


def test_a_normalisation_after_other_work_is_refused(trained):
    with pytest.raises(InputError, match="unclear which images"):
        Classifier(Then(inside(trained), before=lambda x: 1 - x), **GIVEN)
