"""A method's defaults for a network that starts from trained weights."""

import copy

import pytest
import timm
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support import METHODS, TINY, fit, same_tensors, smooth_mlp
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import FastAT
from lightning_modules.data import ImageData
from lightning_modules.methods import Optimizer
from ra_blocks import InputError, RaNet, load_model
from ra_blocks.models.weights import is_trained


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:40] for tensor in digit_batch)), 8)


def shipped():
    return timm.create_model("ra_wrn_tiny.digits", pretrained=True)


def budgets(method, loader, **options):
    seen = []
    watch = LambdaCallback(
        on_train_batch_end=lambda _, module, *__: seen.append(module.current_eps / module.eps)
    )
    trainer = fit(method, loader, callbacks=[watch], **options)
    return type(trainer.optimizers[0]).__name__, pytest.approx(seen)


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet_gn", "ra_wrn_tiny"]
)
def test_a_network_is_trained_after_an_update_and_not_after_a_pass(name):
    model = timm.create_model(name)
    loss = model(torch.rand(2, *model.pretrained_cfg["input_size"]))[:, 0].sum()
    assert not is_trained(model)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert is_trained(model)


def test_statistics_that_are_kept_as_parameters_are_not_learned():
    class Normalize(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.std = torch.nn.Parameter(torch.tensor([0.2, 0.3, 0.4]), requires_grad=False)

    assert not is_trained(torch.nn.Sequential(Normalize(), smooth_mlp()))


def test_a_fit_says_what_it_trains_with(digits, caplog):
    with caplog.at_level("INFO", "lightning.pytorch.utilities"):
        fit(FastAT(shipped()), ImageData(digits, train_size=16, val_size=4))
    assert "Optimiser: ScaledAdamW, lr 0.002" in caplog.text and "Augmentation: none" in caplog.text


def test_loaded_weights_are_trained_without_norm_layers():
    torch.save(smooth_mlp().state_dict(), "weights.pt")
    assert not is_trained(smooth_mlp()) and is_trained(load_model("weights.pt", into=smooth_mlp()))


@pytest.mark.parametrize("kind", METHODS)
def test_every_method_follows_its_start(kind, loader):
    assert budgets(kind(shipped()), loader) == ("ScaledAdamW", [0, 0.5, 1, 1, 1])
    assert budgets(kind(RaNet(TINY)), loader) == ("SGD", [1] * 5)


def test_what_is_set_stays(loader):
    method = FastAT(shipped(), optimizer=Optimizer(), eps_warmup_epochs=0)
    assert budgets(method, loader) == ("SGD", [1] * 5)
    assert budgets(FastAT(RaNet(TINY), eps_warmup_epochs="80%"), loader)[1] == [0, 0.25, 0.5, 0.75, 1]
    assert FastAT(shipped(), lr=0.02).configure_optimizers().param_groups[0]["lr"] == 0.02
    with pytest.raises(InputError, match="share such as 40%"):
        FastAT(RaNet(TINY), eps_warmup_epochs="140%")


def test_a_run_that_was_told_no_end_reaches_its_budget_in_its_first_epoch(loader):
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    fit(method := FastAT(shipped()), loader, max_epochs=None, callbacks=[stop])
    assert method.current_eps == method.eps


def test_a_longer_run_keeps_the_budget_that_it_had_reached(loader):
    fit(FastAT(shipped()), loader).save_checkpoint("short.ckpt")
    assert budgets(FastAT(shipped()), loader, max_epochs=4, ckpt_path="short.ckpt")[1] == [1] * 15
    assert FastAT(shipped(), eps_warmup_epochs="40%").warmup_in(1000) == 400


@pytest.mark.parametrize(("name", "lr"), [("test_resnet", 0.002), ("test_vit", 0.0002)])
def test_the_rate_is_lower_without_batchnorm(name, lr):
    assert Optimizer(name="scaled_adamw").build(timm.create_model(name)).param_groups[0]["lr"] == lr


def test_scaled_adamw_takes_a_position_embedding_for_no_filter():
    model = torch.nn.ParameterList([torch.ones(1, 197, 768)])
    optimizer = Optimizer(name="scaled_adamw", lr=0.001, weight_decay=0).build(model)
    model[0].sum().backward()
    optimizer.step()
    assert model[0].mean().item() == pytest.approx(0.999)


def test_weights_that_are_loaded_after_the_method_is_built_count(loader):
    method = FastAT(timm.create_model("ra_wrn_tiny", in_chans=1))
    method.model.load_state_dict(shipped().state_dict())
    assert budgets(method, loader)[0] == "ScaledAdamW"


@pytest.mark.parametrize("fine_tunes", [True, False])
def test_a_run_keeps_the_defaults_that_it_began_with(loader, fine_tunes):
    def network(is_pretrained):
        torch.manual_seed(0)
        return shipped() if is_pretrained else timm.create_model("ra_wrn_tiny", in_chans=1)

    save = LambdaCallback(on_train_epoch_end=lambda t, _: t.save_checkpoint(f"{t.current_epoch}.ckpt"))
    fit(whole := FastAT(network(fine_tunes), seed=0), loader, max_epochs=3, callbacks=[save])
    fit(resumed := FastAT(network(not fine_tunes), seed=0), loader, max_epochs=3, ckpt_path="0.ckpt")
    assert same_tensors(resumed.state_dict(), whole.state_dict())
    assert FastAT.load_from_checkpoint("0.ckpt").optimizer_settings == whole.optimizer_settings


def test_scaled_adamw_trains_long_filters_as_adamw_trains_those_of_length_one():
    torch.manual_seed(0)
    short = torch.nn.Sequential(
        torch.nn.Linear(6, 4, bias=False), torch.nn.BatchNorm1d(4, eps=1e-12)
    ).double()
    short[0].weight.data = torch.nn.functional.normalize(short[0].weight.data)
    long, inputs, targets = copy.deepcopy(short), torch.rand(16, 6).double(), torch.rand(16, 4).double()
    long[0].weight.data *= 8
    for model, name in ((short, "adamw"), (long, "scaled_adamw")):
        optimizer = Optimizer(name=name, lr=0.01).build(model)
        for _ in range(20):
            optimizer.zero_grad()
            (model(inputs) - targets).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(long[0].weight, 8 * short[0].weight, rtol=1e-4, atol=1e-5)
