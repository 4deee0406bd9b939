"""The rates that are applied are those of a plain PyTorch loop with the same optimiser and scheduler."""

import functools

import hydra
import pytest
import timm
import timm.scheduler
import torch
from lightning import Callback, LightningModule
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from support import TINY, fit, quiet_trainer, smooth_mlp
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import SAT, Natural
from lightning_modules.methods import Optimizer, StepSchedule
from lightning_modules.methods.schedules import Schedule, ScheduleValue
from ra_blocks import InputError, RaNet


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:32] for tensor in digit_batch)), 16)


class Rates(Callback):
    def __init__(self, group=0):
        self.group, self.applied = group, []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.applied.append(optimizer.param_groups[self.group]["lr"])


def rates_of(module, loader, *, group=0, more=(), **options):
    fit(
        module,
        loader,
        callbacks=[rates := Rates(group), *more],
        enable_checkpointing=False,
        **{"max_epochs": 2} | options,
    )
    return rates.applied


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=4)


class Overridden(Natural):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [{"scheduler": one_cycle(optimizer), "interval": "step"}]


class Inner(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images)

    configure_optimizers = Overridden.configure_optimizers


def each_step(optimizer):
    return {"scheduler": one_cycle(optimizer), "interval": "step"}


WAYS = {
    "overridden": Overridden,
    "class": lambda net: Natural(net, optimizer=torch.optim.AdamW, schedule=each_step),
    "instance": lambda net: Natural(net, optimizer=torch.optim.AdamW(net.parameters()), schedule=each_step),
    "hydra": lambda net: Natural(
        net,
        optimizer=hydra.utils.instantiate({"_target_": "torch.optim.AdamW", "_partial_": True}),
        schedule=each_step,
    ),
    "the network's own": lambda net: Natural(Inner(net)),
}


@pytest.mark.parametrize("way", WAYS)
def test_their_optimiser_trains_as_in_a_plain_loop(way, loader):
    ours, plain = smooth_mlp(), smooth_mlp()
    fit(WAYS[way](ours), loader, max_epochs=2)
    scheduler = one_cycle(optimizer := torch.optim.AdamW(plain.parameters()))
    for images, labels in [*loader, *loader]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(images), labels).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_settings_that_an_override_leaves_unused_are_refused(loader):
    with pytest.raises(InputError, match="schedule and lr would go unused"):
        fit(Overridden(smooth_mlp(), schedule=StepSchedule(), lr=0.3), loader)
    assert fit(Overridden(smooth_mlp(), optimizer=Optimizer()), loader).global_step == 2


def test_our_schedule_scales_each_of_their_groups(loader):
    def two_rates(parameters):
        first, *rest = parameters
        return torch.optim.Adam([{"params": [first], "lr": 0.001}, {"params": rest}], 0.02)

    module = Natural(smooth_mlp(), optimizer=two_rates, schedule=StepSchedule(milestones=[0.5]))
    assert rates_of(module, loader) == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])
    assert rates_of(module, loader, group=1) == pytest.approx([0.02, 0.02, 0.002, 0.002])


def test_a_scheduler_on_our_optimiser_takes_the_place_of_our_schedule(loader):
    class Stepped(Natural):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]

    assert rates_of(Stepped(smooth_mlp()), loader) == pytest.approx([0.1, 0.1, 0.05, 0.05])


def test_a_rate_that_a_callback_sets_stays(loader):
    class Slow(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.optimizers[0].param_groups[0]["lr"] = 0.007

    assert rates_of(Natural(smooth_mlp()), loader, more=[Slow()])[2:] == [0.007, 0.007]


def test_stochastic_weight_averaging_has_its_own_rate(loader):
    swa = callbacks.StochasticWeightAveraging(0.003, swa_epoch_start=2, annealing_epochs=1)
    assert rates_of(Natural(smooth_mlp()), loader, more=[swa], max_epochs=4)[-2:] == pytest.approx(
        [0.003] * 2
    )


def test_a_plateau_watches_the_score_in_the_direction_that_it_was_given(loader):
    for mode in ("min", "max"):
        plateau = functools.partial(
            lr_scheduler.ReduceLROnPlateau, mode=mode, patience=0, threshold=9, threshold_mode="abs"
        )
        module = SAT(
            smooth_mlp(), steps=1, optimizer=functools.partial(torch.optim.SGD, lr=0.1), schedule=plateau
        )
        (trainer := quiet_trainer(max_epochs=3)).fit(module, loader, loader)
        assert (
            trainer.lr_scheduler_configs[0].monitor
            == {"min": "train_loss", "max": "val_robust_accuracy"}[mode]
        )
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.001)


def test_the_tuner_finds_a_subclasss_own_attribute(loader):
    class Mine(Natural):
        learning_rate = 9.0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.learning_rate)

    finder = Tuner(quiet_trainer(max_epochs=9)).lr_find(
        module := Mine(smooth_mlp()), loader, num_training=15, early_stop_threshold=None
    )
    assert rates_of(module, loader) == [finder.suggestion()] * 4


class WithRate(Natural):
    def __init__(self, model, lr=9.0, **options):
        super().__init__(model, schedule=StepSchedule(milestones=[]), **options)
        self.lr = lr


def test_a_subclasss_own_lr_is_not_the_optimisers_until_the_tuner_sets_it(loader):
    assert rates_of(WithRate(smooth_mlp(), optimizer=Optimizer(lr=0.02)), loader) == [0.02] * 4
    with pytest.raises(InputError, match=r"sets self\.lr"):
        fit(WithRate(smooth_mlp()), loader)

    module, tuner = WithRate(smooth_mlp()), Tuner(quiet_trainer(max_epochs=9))
    rates = [tuner.lr_find(module, loader, num_training=15, early_stop_threshold=None).suggestion()] * 4
    assert rates_of(module, loader) == rates
    module.trainer.save_checkpoint("tuned.ckpt")
    assert rates_of(WithRate.load_from_checkpoint("tuned.ckpt", model=smooth_mlp()), loader) == rates
    assert rates_of(WithRate(smooth_mlp()), loader, max_epochs=4, ckpt_path="tuned.ckpt") == rates


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_fused_optimiser_is_clipped_as_any_other(loader, precision, algorithm):
    def trained(**args):
        scaler = torch.amp.GradScaler("cpu", init_scale=64) if precision == "16-mixed" else None
        options = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
        module = Natural(smooth_mlp(), optimizer=Optimizer(args=args))
        fit(module, loader, plugins=[MixedPrecision(precision, "cpu", scaler)], **options)
        return module.state_dict()

    torch.testing.assert_close(trained(fused=True), trained())


def test_a_callbacks_rate_outlasts_a_resume(loader):
    class Slow(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.optimizers[0].param_groups[0]["lr"] = 0.007

    fit(
        Natural(smooth_mlp()),
        loader,
        max_epochs=3,
        callbacks=[Slow(), callbacks.ModelCheckpoint("c", "{epoch}", save_top_k=-1)],
    )
    assert rates_of(Natural(smooth_mlp()), loader, max_epochs=3, ckpt_path="c/epoch=0.ckpt") == [0.007] * 4


def test_an_optimiser_that_is_used_again_starts_from_its_own_rate(loader):
    network = smooth_mlp()
    module = Natural(
        network, optimizer=torch.optim.SGD(network.parameters(), 0.2), schedule=StepSchedule(milestones=[0.5])
    )
    assert rates_of(module, loader) == rates_of(module, loader) == pytest.approx([0.2, 0.2, 0.02, 0.02])


@pytest.mark.parametrize(
    ("in_epochs", "rates"), [(True, [0.1, 0.1, 0.05, 0.05]), (False, [0.1, 0.05, 0.025, 0.0125])]
)
def test_timms_schedulers(loader, in_epochs, rates):
    schedule = functools.partial(
        timm.scheduler.StepLRScheduler, decay_t=1, decay_rate=0.5, t_in_epochs=in_epochs
    )
    assert rates_of(Natural(smooth_mlp(), schedule=schedule), loader) == pytest.approx(rates)


def test_a_schedule_is_a_subclass_of_ours_or_makes_a_scheduler(loader):
    class Tenths(Schedule):
        def __call__(self, epoch, epochs):
            return ScheduleValue(0.1 ** int(epoch))

    for schedule in (Tenths(), lambda any_name, gamma=0.1: lr_scheduler.StepLR(any_name, 1, gamma)):
        assert rates_of(Natural(smooth_mlp(), schedule=schedule), loader) == pytest.approx(
            [0.1, 0.1, 0.01, 0.01]
        )


def test_our_schedule_runs_under_manual_optimisation(loader):
    class Manual(Natural):
        def training_step(self, batch, index):
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()

    module = Manual(smooth_mlp(), schedule=StepSchedule(milestones=[0.5]))
    module.automatic_optimization = False
    assert rates_of(module, loader) == pytest.approx([0.1, 0.1, 0.01, 0.01])


@pytest.mark.parametrize(
    "name", ["Adam", "rmsprop", "lbfgs", "lamb", "lion", "adafactor", "adahessian", "muon", "lookahead_adam"]
)
def test_an_optimiser_by_name_lowers_the_loss(name, loader):
    model, (images, labels) = smooth_mlp(), loader.dataset.tensors
    before, loader = nn.functional.cross_entropy(model(images), labels), DataLoader(loader.dataset, 32)
    fit(
        Natural(model, optimizer=Optimizer(name=name, lr=0.01), schedule=StepSchedule(milestones=[])),
        loader,
        max_epochs=3,
    )
    assert nn.functional.cross_entropy(model(images), labels) < before


def test_every_name_builds_or_says_why_not():
    built = []
    for name in timm.optim.list_optimizers():
        try:
            built.append(Optimizer(name=name, layer_decay=0.9, lr=0.01).build(RaNet(TINY)))
        except InputError as error:
            assert name in str(error)
    assert len(built) > 50


@pytest.mark.parametrize("name", ["test_vit", "ra_wrn_tiny"])
def test_layer_decay_gives_timms_rates(name):
    network = timm.create_model(name)
    groups = timm.optim.param_groups_layer_decay(network, layer_decay=0.5)
    optimizer = Optimizer(name="adamw", lr=0.01, layer_decay=0.5).build(nn.Sequential(network))
    expected = {p: 0.01 * group["lr_scale"] for group in groups for p in group["params"]}
    assert {p: group["lr"] for group in optimizer.param_groups for p in group["params"]} == expected


def test_layer_decay_in_a_plain_network_holds_under_the_schedule(loader):
    module = Natural(
        smooth_mlp(), optimizer=Optimizer(layer_decay=0.5), schedule=StepSchedule(milestones=[0.5])
    )
    assert rates_of(module, loader) == pytest.approx([0.05, 0.05, 0.005, 0.005])
    assert rates_of(module, loader, group=-1) == pytest.approx([0.1, 0.1, 0.01, 0.01])
