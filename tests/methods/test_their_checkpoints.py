import copy
import functools
import shutil

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import TorchCheckpointIO
from support import ROOT, TINY, RunsCode, fit, quiet_trainer, same_tensors, smooth_mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import SAT, TRADES, Natural
from lightning_modules.callbacks import BestAndLast, WeightAveraging
from lightning_modules.methods import CyclicSchedule, Optimizer
from ra_blocks import InputError, RaNet, TimmClassifier, export_model, load_model
from ra_blocks.attacks import APGD, FGSM


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:32] for tensor in digit_batch)), 16)


def saved(module, loader, **options):
    fit(module, loader, **options).save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def noting_live(live):
    return LambdaCallback(
        on_train_epoch_end=lambda _, module: live.update(copy.deepcopy(module.model.state_dict()))
    )


def test_every_setting_comes_back(loader):
    settings = {
        "norm": "L2",
        "eps": 0.4,
        "beta": 2.5,
        "steps": 2,
        "step_size": "40/255",
        "start": "uniform",
        "batchnorm": "batch",
        "optimizer": Optimizer(name="lamb", lr=0.02, args={"betas": (0.8, 0.9)}),
        "schedule": CyclicSchedule(knots=[[0, 0.5], [1, 1]]),
        "validation_attack": APGD(0.3, norm="L2", steps=3),
        "eps_warmup_epochs": 0.5,
        "awp_gamma": 0.01,
    }
    torch.manual_seed(5)
    module = TRADES(RaNet(TINY, drop_path_rate=0.5), **settings)
    path = saved(module, loader)
    torch.manual_seed(6)
    back = TRADES.load_from_checkpoint(path)
    assert back.validation_attack == settings["validation_attack"] and back.seed == 5
    for each in (module, back):
        torch.manual_seed(0)
        fit(each, loader)
    assert same_tensors(module.state_dict(), back.state_dict())
    assert TRADES.load_from_checkpoint(path, beta=9).beta == 9


def test_a_timm_model_is_rebuilt_and_another_is_asked_for(loader):
    network = TimmClassifier("test_resnet", in_chans=1, num_classes=10)
    assert same_tensors(
        Natural.load_from_checkpoint(saved(Natural(network), loader)).model.state_dict(), network.state_dict()
    )
    with pytest.raises(InputError, match=r"Sequential.*model=network"):
        Natural.load_from_checkpoint(saved(Natural(smooth_mlp()), loader))


class Fixed(SAT):
    def __init__(self, width, *, weight=1.0, note=None, **options):
        super().__init__(RaNet(TINY.replace(widths=[8, width])), steps=1, **options)
        self.weight, self.note = 2 * weight, note


class Keeps(SAT):
    def __init__(self, model, weight=1.0, **options):
        super().__init__(model, steps=1, **options)
        self.save_hyperparameters(ignore="model")


def test_a_subclass_is_called_as_it_was(loader):
    back = Fixed.load_from_checkpoint(saved(Fixed(12, weight=3, eps=0.02), loader))
    assert (back.weight, back.eps, back.model.spec.widths) == (6, 0.02, (8, 12))
    back = Keeps.load_from_checkpoint(saved(Keeps(RaNet(TINY), 4, eps=0.02), loader))
    assert (back.hparams.weight, back.eps) == (4, 0.02)


def test_what_was_code_must_be_passed_again(loader):
    with pytest.raises(InputError, match="Pass note="):
        Fixed.load_from_checkpoint(saved(Fixed(8, note=object()), loader))
    path = saved(Natural(RaNet(TINY), optimizer=lambda p: torch.optim.Adam(p)), loader)
    back = Natural.load_from_checkpoint(path)  # It can be scored as it is.
    with pytest.raises(InputError, match="Pass optimizer="):
        fit(back, loader)
    assert (
        type(fit(Natural.load_from_checkpoint(path, optimizer=torch.optim.Adam), loader).optimizers[0])
        is torch.optim.Adam
    )


@pytest.mark.parametrize(
    "value",
    [
        {"partial": "os.mkdir", "init_args": {"path": "ran"}},
        {"partial": "torch.optim.optimizer.torch.hub.load", "init_args": {}},
        RunsCode("ran"),
    ],
)
def test_a_checkpoint_names_no_code(loader, tmp_path, value):
    content = torch.load(saved(Natural(RaNet(TINY)), loader))
    content["ra_blocks"]["method"]["arguments"]["optimizer"] = value
    torch.save(content, "saved.ckpt")
    with pytest.raises(InputError, match=r"a file is not allowed to load|Python objects"):
        Natural.load_from_checkpoint("saved.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_first_release_checkpoint_takes_its_settings_from_its_run(loader):
    run = shutil.copytree(ROOT / "tests/compatibility/stopped/0.1/trades", "run")
    back = TRADES.load_from_checkpoint(f"{run}/checkpoints/best.ckpt")
    assert (back.eps, back.steps, back.awp_gamma, back.validation_attack.steps) == (0.05, 2, 0.005, 1)
    assert type(back.schedule) is CyclicSchedule and fit(back, loader).global_step == 2
    with pytest.raises(InputError, match="settings of a TRADES"):
        SAT.load_from_checkpoint(f"{run}/checkpoints/best.ckpt")

    alone = TRADES.load_from_checkpoint(shutil.copy(f"{run}/checkpoints/best.ckpt", "."))
    assert alone.eps == 0.05 and same_tensors(alone.model.state_dict(), load_model(run).state_dict())
    with pytest.raises(InputError, match="does not say what beta, steps"):
        fit(alone, loader)


def test_another_method_or_norm_does_not_take_a_checkpoints_settings(loader):
    path = saved(TRADES(RaNet(TINY), eps=0.02, steps=1), loader)
    with pytest.raises(InputError, match="settings of a TRADES"):
        SAT.load_from_checkpoint(path)
    with pytest.raises(InputError, match=r"pass eps too, such as 0\.5"):
        TRADES.load_from_checkpoint(path, norm="L2")
    assert TRADES.load_from_checkpoint(path, norm="L2", eps=0.5).eps == 0.5


def test_live_and_averaged_weights(loader):
    module, averaging = Natural(RaNet(TINY)), WeightAveraging(0.9, warmup=0)
    path = saved(module, loader, callbacks=[averaging, noting_live(live := {})])
    average = copy.deepcopy(module.model).eval()
    assert not same_tensors(live, average.state_dict())
    for choice, expected in (("live", live), ("averaged", average.state_dict())):
        assert same_tensors(Natural.load_from_checkpoint(path, weights=choice).model.state_dict(), expected)
        assert same_tensors(load_model(path, weights=choice).state_dict(), expected)

    trainer = fit(
        module, loader, callbacks=[averaging]
    )  # Its average moves on, and the checkpoint's must return.
    for each in (trainer, quiet_trainer()):
        torch.testing.assert_close(
            torch.cat(each.predict(module, loader, ckpt_path=path)), average(loader.dataset.tensors[0])
        )


def test_fitting_in_stages_gives_the_same_average(loader):
    class Exports(SAT):
        def on_train_end(self):
            self.exported = copy.deepcopy(self.model.state_dict())

    ends, averaging = [], WeightAveraging(0.9, warmup=0)
    for stages in ([3], [1, 3]):
        module = Exports(smooth_mlp(), steps=1, eps_warmup_epochs=2, optimizer=torch.optim.SGD, seed=0)
        module.strict_settings = False
        trainer = quiet_trainer(callbacks=[averaging])
        for trainer.fit_loop.max_epochs in stages:
            trainer.fit(module, loader)
        assert same_tensors(module.exported, module.model.state_dict())
        ends.append(module.exported)
    assert same_tensors(*ends)

    next(module.parameters()).data[-1] = 0  # As pruning would.
    trainer.save_checkpoint("pruned.ckpt")
    assert same_tensors(load_model("pruned.ckpt", into=smooth_mlp()).state_dict(), module.model.state_dict())


def test_a_checkpoint_from_the_middle_of_a_validation_has_both_sets_of_weights(loader):
    module = Natural(RaNet(TINY), validation_attack=FGSM(0.1))
    saving = LambdaCallback(on_validation_batch_end=lambda trainer, *_: trainer.save_checkpoint("saved.ckpt"))
    listed = [WeightAveraging(0.9, warmup=0), noting_live(live := {}), saving]
    quiet_trainer(callbacks=listed).fit(module, loader, loader)
    assert not same_tensors(live, module.model.state_dict())
    for choice, expected in (("live", live), ("averaged", module.model.state_dict())):
        assert same_tensors(load_model("saved.ckpt", weights=choice).state_dict(), expected)


@pytest.mark.parametrize("first", [True, False])
def test_a_compiled_network_resumes_uncompiled_and_back(loader, first):
    def run(is_compiled, epochs, **options):
        network = torch.compile(smooth_mlp(), backend="eager") if is_compiled else smooth_mlp()
        module = Natural(network, optimizer=torch.optim.Adam)
        fit(
            module,
            loader,
            max_epochs=epochs,
            callbacks=[WeightAveraging(warmup=0), BestAndLast("c")],
            **options,
        )
        return list(module.scored_model.parameters())

    expected = run(False, 2)
    run(first, 1)
    torch.testing.assert_close(run(not first, 2, ckpt_path="c/last.ckpt"), expected)


def test_their_checkpoint_plugin_does_the_writing(loader, tmp_path):
    class InMemory(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            kept[str(path)] = checkpoint

    kept = {}
    trainer = fit(Natural(smooth_mlp()), loader, plugins=[plugin := InMemory()], callbacks=[BestAndLast("c")])
    assert set(kept) == {"c/best.ckpt", "c/last.ckpt"} and trainer.strategy.checkpoint_io is plugin
    assert list(tmp_path.iterdir()) == []


def test_an_fsspec_url(loader, tmp_path):
    url = f"memory://{tmp_path.name}"
    fit(Natural(RaNet(TINY)), loader, callbacks=[BestAndLast(url)])
    module = Natural(RaNet(TINY))
    trainer = fit(module, loader, max_epochs=2, callbacks=[BestAndLast(url)], ckpt_path=f"{url}/last.ckpt")
    for network in (load_model(f"{url}/last.ckpt"), Natural.load_from_checkpoint(f"{url}/last.ckpt").model):
        assert same_tensors(network.state_dict(), module.model.state_dict())
    assert trainer.test(module, loader, ckpt_path="best", verbose=False)
    assert len(fsspec.filesystem("memory").ls(tmp_path.name)) == 2 and list(tmp_path.iterdir()) == []


def test_of_equally_robust_epochs_the_more_accurate_one_is_best(loader):
    module = SAT(smooth_mlp(), eps=0.9, steps=1, optimizer=functools.partial(torch.optim.Adam, lr=0.01))
    module.adversary = lambda eps: None  # So it learns, and is never robust.
    quiet_trainer(max_epochs=3, callbacks=[best := BestAndLast("c")]).fit(module, loader, loader)
    assert (best.best_score, best.best_epoch) == (0, 2)


@pytest.mark.parametrize(
    "network", [functools.partial(RaNet, TINY.replace(mean=[0.2], std=[0.7])), smooth_mlp]
)
def test_what_a_normalising_loader_trained_comes_back_as_a_network_of_pixels(digit_batch, network):
    images, labels = (tensor[:16] for tensor in digit_batch)
    module = Natural(network(), mean=[0.3], std=[0.4])
    path = saved(module, DataLoader(TensorDataset((images - 0.3) / 0.4, labels), 16))
    expected, loaded = module.eval()((images - 0.3) / 0.4), [load_model(path, into=network())]
    if not isinstance(module.model, nn.Sequential):
        export_model(path, "exported")
        loaded += [load_model(path), load_model("exported")]
    for each in loaded:
        torch.testing.assert_close(each(images), expected)
    torch.testing.assert_close(
        Natural.load_from_checkpoint(path, model=network()).eval()((images - 0.3) / 0.4), expected
    )
