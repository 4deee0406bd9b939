"""Batches and networks as other libraries make them, against the same training on plain ones."""

import collections
import dataclasses
import threading
import types
import warnings

import pytest
import torch
import torchvision
from lightning.pytorch.callbacks import LambdaCallback
from support import METHODS, MULTI_STEP, Then, fit, quiet_trainer, smooth_mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_modules import MART, SAT, TRADES, FastAT, Natural
from lightning_modules.callbacks import BestAndLast, WeightAveraging
from ra_blocks import Classifier, InputError, evaluate, load_model
from ra_blocks.attacks import APGD, FGSM, PGD, Fast, TorchAttack, mart_loss, trades_loss


@pytest.fixture
def pairs(digit_batch):
    return TensorDataset(*(tensor[:32] for tensor in digit_batch))


def loader_of(pairs, form=lambda x, y: (x, y)):
    return DataLoader(pairs, 16, collate_fn=lambda rows: form(*default_collate(rows)))


def outcome(method, network, loader, **options):
    """The trained weights, the logged metrics and the predictions."""
    steps = {"steps": 2} if method in MULTI_STEP else {}
    module = method(network, eps=0.05, seed=0, **steps | options)
    (trainer := quiet_trainer()).fit(module, loader, loader)
    metrics = dict(trainer.callback_metrics)
    return list(network.parameters()), metrics, trainer.predict(module, loader)


@dataclasses.dataclass
class Example:
    img: torch.Tensor
    target: torch.Tensor


FORMS = {
    "dictionary": lambda x, y: {"id": y + 1, "label": y, "image": x},
    "hugging face": lambda x, y: collections.UserDict(pixel_values=x, labels=y),
    "dataclass": Example,
    "with indices": lambda x, y: [x, y, torch.arange(len(y))],
    "uint8": lambda x, y: (x, y.byte()),
    "int32": lambda x, y: (x, y.int()),
    "floats": lambda x, y: (x, y.float()),
    "column": lambda x, y: (x, y[:, None]),
    "one-hot": lambda x, y: (x, nn.functional.one_hot(y, 10)),
    "tv_tensors": lambda x, y: (tv_tensors.Image(x), y),
    "transposed": lambda x, y: (x.transpose(2, 3).contiguous().transpose(2, 3), y),
}


@pytest.mark.parametrize("method", [SAT, MART])
def test_a_form_of_batch_changes_nothing(method, pairs):
    expected = outcome(method, smooth_mlp(), loader_of(pairs))
    found = {name: outcome(method, smooth_mlp(), loader_of(pairs, form)) for name, form in FORMS.items()}
    torch.testing.assert_close(found, dict.fromkeys(FORMS, expected))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda x, y: {"image": x, "class": y}, "holds the labels.*'class'"),
        (lambda x, y: {"image": x, "img": x, "label": y}, "holds the images"),
        (lambda x, y: {"a": (x, y), "b": (x, y)}, "several loaders"),
        (lambda x, y: (x, y + 0.5), "whole class numbers"),
        (lambda x, y: (x, torch.ones(len(y), 10)), "sum to 1"),
        (lambda x, y: (x, nn.functional.one_hot(y, 12)), "shares for 12 classes"),
        (lambda x, y: (x, y + 5), "model has 10 classes"),
        (lambda x, y: (x - 0.5, y), "mean= and std="),
    ],
)
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_batch_that_cannot_be_read_is_refused_by_name(pairs, stage, form, message):
    with pytest.raises(InputError, match=message):
        getattr(quiet_trainer(), stage)(SAT(smooth_mlp(), steps=1), loader_of(pairs, form))


@pytest.mark.parametrize("mix", [v2.MixUp, v2.CutMix])
@pytest.mark.parametrize("method", METHODS)
def test_mixed_labels_train(method, mix, pairs):
    _, metrics, _ = outcome(
        method, smooth_mlp(), loader_of(pairs, mix(num_classes=10)), awp_gamma=0.01, label_smoothing=0.1
    )
    assert (
        1 < metrics["train_loss"] < 5
        and 0 <= metrics["val_robust_accuracy"] <= metrics["val_clean_accuracy"] <= 1
    )


@pytest.mark.parametrize("loss", [trades_loss, mart_loss])
def test_a_mixed_labels_loss_is_the_mixture_of_the_losses(loss):
    torch.manual_seed(0)
    clean, attacked, (first, second) = torch.randn(50, 3), torch.randn(50, 3), torch.randint(3, (2, 50))
    mixed = 0.3 * nn.functional.one_hot(first, 3) + 0.7 * nn.functional.one_hot(second, 3)
    torch.testing.assert_close(
        loss(clean, attacked, mixed), 0.3 * loss(clean, attacked, first) + 0.7 * loss(clean, attacked, second)
    )


def test_attacks_follow_mixed_labels_or_refuse_them(trained, pairs):
    images, labels = pairs.tensors
    one_hot = nn.functional.one_hot(labels, 10).float()
    mixed = 0.6 * one_hot + 0.4 * one_hot.roll(1, 0)
    (gradient,) = torch.autograd.grad(
        nn.functional.cross_entropy(trained(x := images.clone().requires_grad_()), mixed), x
    )
    torch.testing.assert_close(
        FGSM(0.1)(trained, images, mixed), (images + 0.1 * gradient.sign()).clamp(0, 1)
    )
    for attack in (PGD(0.1, restarts=2), APGD(0.1, steps=5, early_stop=False)):
        losses = [
            nn.functional.cross_entropy(trained(x), mixed) for x in (images, attack(trained, images, mixed))
        ]
        assert losses[1] > losses[0] + 0.5
    for attack in (
        PGD(0.1, loss="cw"),
        APGD(0.1, loss="targeted", steps=2),
        Fast(0.1),
        TorchAttack(0.1, name="FGSM"),
    ):
        both = [
            attack(trained, images, y, generator=torch.Generator().manual_seed(0)) for y in (labels, one_hot)
        ]
        assert torch.equal(*both)
        with pytest.raises(InputError, match="labels are mixed"):
            attack(trained, images, mixed)


@pytest.mark.parametrize("awp_gamma", [0, 0.01])
@pytest.mark.parametrize("method", METHODS)
def test_a_loader_that_normalises_trains_as_a_network_that_does(method, awp_gamma, pairs):
    inside = Then(smooth_mlp(), before=lambda x: (x - 0.25) / 0.5)
    normalizing = loader_of(pairs, lambda x, y: (v2.Normalize([0.25], [0.5])(x), y))
    found = outcome(method, smooth_mlp(), normalizing, mean=[0.25], std=0.5, awp_gamma=awp_gamma)
    expected = outcome(method, inside, loader_of(pairs), awp_gamma=awp_gamma)
    torch.testing.assert_close((found[0], found[2]), (expected[0], expected[2]))


def test_wrong_statistics_are_refused(pairs):
    with pytest.raises(InputError, match=r"after undoing mean=\[0.5\]"):
        fit(SAT(smooth_mlp(), mean=0.5, std=0.5), loader_of(pairs, lambda x, y: ((x - 0.3) / 0.2, y)))


def test_several_validation_loaders_are_scored_apart(trained, pairs):
    loaders = {"right": loader_of(pairs), "wrong": loader_of(pairs, lambda x, y: (x, (y + 1) % 10))}
    module = SAT(trained, eps=0.1, seed=0)
    alone = [quiet_trainer().validate(module, each, verbose=False)[0] for each in loaders.values()]
    (trainer := quiet_trainer()).validate(module, loaders, verbose=False)
    expected = {
        f"{name}/dataloader_idx_{i}": value
        for i, scores in enumerate(alone)
        for name, value in scores.items()
    }
    assert trainer.callback_metrics == alone[0] | expected and alone[0] != alone[1]


def test_prediction_needs_no_labels(trained, pairs):
    images = pairs.tensors[0]
    for source in (images, TensorDataset(images), [{"pixel_values": image} for image in images]):
        torch.testing.assert_close(
            quiet_trainer().predict(SAT(trained), DataLoader(source, 32))[0], trained(images)
        )


OUTPUTS = {
    "one-tuple": {"after": lambda z: (z,)},
    "with feature maps": {"after": lambda z: (z[:, :, None, None], z)},
    "dictionary": {"after": lambda z: {"features": z[:, :3], "logits": z}},
    "attribute": {"after": lambda z: types.SimpleNamespace(logits=z)},
    "with probabilities": {"after": lambda z: [z, z.softmax(1)]},
    "in place": {"before": lambda x: x.mul_(2) / 2},
}


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_form_of_output_changes_nothing(output, pairs):
    wrapped, plain = Then(smooth_mlp(), **OUTPUTS[output]), smooth_mlp()
    torch.testing.assert_close(
        *(outcome(TRADES, network, loader_of(pairs), awp_gamma=0.01) for network in (wrapped, plain))
    )
    verdicts = [
        evaluate(network, pairs, eps=0.01, suite="aa-compact", samples=8).robust
        for network in (wrapped, plain)
    ]
    assert torch.equal(*verdicts)


@pytest.mark.parametrize(
    "after",
    [
        lambda z: (z, z[:, :4]),
        lambda z: {"out": z, "embedding": z[:, :4]},
        lambda z: z[:, :, None, None],
    ],
)
def test_the_line_in_the_refusal_makes_an_output_work(pairs, after):
    network, loader = Then(smooth_mlp(), after), loader_of(pairs, lambda x, y: (x, y % 2))
    with pytest.raises(InputError) as error:
        fit(SAT(network, steps=1), loader)
    line = str(error.value)[str(error.value).index("Classifier(") :].rstrip(".")
    adapted = eval(line, {"Classifier": Classifier, "torch": torch, "network": network, "model": network})
    assert fit(SAT(adapted, steps=1), loader).global_step == 2


def test_torchvisions_googlenet():
    network = torchvision.models.googlenet(num_classes=3, init_weights=False)
    fit(FastAT(network), DataLoader(TensorDataset(torch.rand(2, 3, 32, 32), torch.tensor([0, 2])), 2))
    assert all(head.weight.grad.any() for head in (network.fc, network.aux1.fc2, network.aux2.fc2))


@pytest.mark.parametrize("method", [Natural, TRADES, MART])
def test_a_second_head_learns_from_its_cross_entropy(method, pairs):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.side = smooth_mlp(), smooth_mlp(seed=1)

        def forward(self, images):
            return self.main(images), self.side(images)

    (images, labels), alone = pairs.tensors, smooth_mlp(seed=1)
    fit(module := method(TwoHeads(), eps=0), DataLoader(pairs, len(pairs)))
    (0.3 * nn.functional.cross_entropy(alone(images), labels)).backward()
    torch.testing.assert_close(module.model.side[1].weight.grad, alone[1].weight.grad)


class Unusual(nn.Module):
    """Holds what cannot be copied, saved as a tensor or averaged."""

    def __init__(self):
        super().__init__()
        self.layer, self.lock = nn.Linear(64, 10), threading.Lock()
        self.count = nn.Parameter(torch.zeros((), dtype=torch.long), requires_grad=False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        pass

    def forward(self, images):
        return self.layer(images.flatten(1))


def _old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(64, 10)))


NETWORKS = {
    "lazy": lambda: nn.Sequential(nn.LazyConv2d(2, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(10)),
    "weight norm": _old_weight_norm,
    "spectral norm": lambda: nn.Sequential(
        nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(64, 10))
    ),
    "scripted": lambda: torch.jit.script(smooth_mlp()),
    "channels last": lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 10)).to(
        memory_format=torch.channels_last
    ),
    "unusual": Unusual,
}


@pytest.mark.parametrize("sanity_steps", [0, 1])
@pytest.mark.parametrize("kind", NETWORKS)
def test_any_module_that_pytorch_trains(kind, sanity_steps, pairs):
    module = SAT(NETWORKS[kind](), eps=0.01, steps=1, optimizer=torch.optim.Adam, lr=0.03)
    listed, loader = [WeightAveraging(0.5), BestAndLast("c")], loader_of(pairs)
    (trainer := quiet_trainer(max_epochs=4, callbacks=listed, num_sanity_val_steps=sanity_steps)).fit(
        module, loader, loader
    )
    assert trainer.callback_metrics["val_clean_accuracy"] > 0.4
    back = load_model("c/last.ckpt", into=NETWORKS[kind]())
    torch.testing.assert_close(back(pairs.tensors[0]), torch.cat(trainer.predict(module, loader)))


def test_a_network_that_cannot_be_copied_is_never_scored_without_its_average(pairs):
    asks = LambdaCallback(on_train_epoch_end=lambda _, module: module.scored_model)
    with pytest.raises(InputError, match="cannot be copied to hold its average"):
        fit(Natural(Unusual()), loader_of(pairs), callbacks=[WeightAveraging(warmup=0), asks])


def test_double_precision_trains_and_true_half_is_refused(pairs):
    trainer = quiet_trainer(precision="64-true")
    trainer.fit(module := TRADES(smooth_mlp(), steps=2), loader_of(pairs), loader_of(pairs))
    assert module.model[1].weight.dtype == torch.float64 and "val_robust_accuracy" in trainer.callback_metrics
    with pytest.raises(InputError, match="Use bf16-mixed"):
        fit(SAT(smooth_mlp()), loader_of(pairs), precision="bf16-true")


@pytest.mark.parametrize(("outputs", "warns"), [(10, False), (1000, True)])
def test_a_head_for_far_more_classes_is_pointed_out(pairs, caplog, outputs, warns):
    fit(Natural(smooth_mlp(outputs)), loader_of(pairs), max_epochs=2)
    assert caplog.text.count("num_classes=10") == warns


@pytest.mark.parametrize("norm", ["L2", "L1"])
@pytest.mark.parametrize("method", [Natural, SAT, TRADES, MART])
def test_only_linf_has_a_default_budget(method, norm):
    assert method(smooth_mlp()).eps == method(smooth_mlp(), norm=norm, eps="8/255").eps == 8 / 255
    with pytest.raises(InputError, match=f"Set eps, the {norm} budget"):
        method(smooth_mlp(), norm=norm)


@pytest.mark.parametrize(("start", "distance"), [("clean", 0), ("gaussian", 0.0008), ("uniform", 0.05)])
def test_apgd_starts_where_the_method_says(start, distance):
    seen, images = [], torch.full((32, 1, 8, 8), 0.5)
    network = Then(smooth_mlp(), before=lambda x: seen.append(x.detach()) or x)
    SAT(network, attack="apgd", start=start).perturb(
        images, torch.zeros(32, dtype=torch.long), 0.1, torch.Generator()
    )
    assert (seen[0] - images).abs().mean() == pytest.approx(distance, rel=0.1)


def test_a_split_takes_slices_and_numbers(digits):
    for split in (
        digits.test,
        digits.test.in_memory(),
        type(digits.test)(digits.test.images[:9], torch.arange(9)),
    ):
        assert torch.equal(split[:4], split[torch.arange(4)]) and torch.equal(
            split[-1], split[[len(split) - 1]][0]
        )
