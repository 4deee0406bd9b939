"""FGSM-PGI against its published algorithm, written out plainly."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import run_process
from support import TINY, fit, same_tensors, smooth_mlp, write_pool
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_modules import FGSMPGI
from lightning_modules.data import GeneratedPool, ImageData, Indexed, read_digits
from lightning_modules.methods.fgsm_pgi import Prior
from ra_blocks import RaNet
from ra_blocks.core.errors import InputError

EPS, COUNT = 8 / 255, 24


def examples():
    """Whole 255ths, as any image file has them."""
    split = read_digits().test
    return (split[:COUNT] * 255).round() / 255, split.labels[:COUNT]


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def build(model=None, **options):
    return FGSMPGI(model or smooth_mlp(), eps=EPS, seed=0, optimizer=sgd, label_smoothing=0.4, **options)


def with_known_start(module, images):
    signs = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).sign()
    prior = Prior.empty(len(images), images)
    prior.keep(torch.arange(len(images)), signs, torch.zeros_like(signs), is_shared=False)
    module.on_train_start = lambda: setattr(module, "prior", prior)
    return EPS * signs


def test_it_follows_the_published_algorithm():
    (images, labels), model = examples(), RaNet(TINY)
    plain, module = copy.deepcopy(model), build(model)
    kept, momenta, optimizer = (
        with_known_start(module, images),
        torch.zeros_like(images),
        sgd(plain.parameters()),
    )
    for rows in torch.arange(COUNT).split(8) * 3:
        clean, classes = images[rows], labels[rows]
        start = (clean + kept[rows]).clamp(0, 1).requires_grad_()
        before = plain(start)
        (gradient,) = torch.autograd.grad(
            F.cross_entropy(before, classes, label_smoothing=0.4), start, retain_graph=True
        )
        momenta[rows] = gradient / gradient.abs().sum() + 0.3 * momenta[rows]
        trained_on, kept[rows] = (
            (kept[rows] + EPS * direction.sign()).clamp(-EPS, EPS).clamp(-clean, 1 - clean)
            for direction in (gradient, momenta[rows])
        )
        after = plain(clean + trained_on)
        optimizer.zero_grad()
        (F.cross_entropy(after, classes, label_smoothing=0.4) + 10 * F.mse_loss(after, before)).backward()
        optimizer.step()

    fit(module, DataLoader(Indexed(TensorDataset(images, labels)), 8), max_epochs=3)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)
    ours, _ = module.prior.look_up(torch.arange(COUNT), torch.Generator())
    assert ((EPS * ours - kept).abs() > 1e-6).float().mean() < 0.01  # A momentum near 0 may round either way.


def test_perturbations_are_drawn_afresh_after_each_span():
    starts = []

    class Watched(FGSMPGI):
        def loss(self, *arguments):
            starts.append(self._start)
            return super().loss(*arguments)

    grey = TensorDataset(torch.full((COUNT, 1, 8, 8), 0.5), examples()[1])
    fit(Watched(smooth_mlp(), eps=0.25, reset_epochs=2), DataLoader(Indexed(grey), COUNT), max_epochs=4)
    # A drawn start is at a corner of the budget. A step then takes about half of its values to 0.
    assert [bool((start != 0.5).all()) for start in starts] == [True, False, True, False]


def test_resuming_is_exact_and_scoring_needs_no_perturbations(digits):
    whole, resumed, data = build(), build(smooth_mlp(seed=1)), ImageData(digits, train_size=256)
    saving = [ModelCheckpoint("c", "{epoch}", save_top_k=-1)]
    trainer = fit(whole, data, max_epochs=3, callbacks=saving)
    fit(resumed, data, max_epochs=3, ckpt_path="c/epoch=0.ckpt")
    assert same_tensors(whole.state_dict(), resumed.state_dict())
    assert whole.prior.is_known.all() and torch.equal(whole.prior.momenta, resumed.prior.momenta)
    back = FGSMPGI.load_from_checkpoint("c/epoch=2.ckpt", model=smooth_mlp())
    assert back.prior is None and back.label_smoothing == 0.4
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert "kept_perturbations" not in torch.load("weights.ckpt")


def test_a_dictionary_or_a_subset_has_its_indices():
    rows = [{"image": image, "label": label} for image, label in zip(*examples(), strict=True)]
    fit(module := build(), DataLoader(Subset(Indexed(rows), [3, 20]), 2))
    assert module.prior.is_known.nonzero().flatten().tolist() == [3, 20]


def test_a_third_part_that_is_no_index_is_pointed_out_and_a_new_run_starts_afresh(caplog):
    fit(module := build(), DataLoader(Indexed(TensorDataset(*(part[:8] for part in examples()))), 8))
    assert "different indices" not in caplog.text
    fit(module, DataLoader(TensorDataset(*examples(), torch.arange(COUNT) % 2), 8))
    assert "24 images had only 2 different indices" in caplog.text and len(module.prior.is_known) == COUNT


def test_a_dry_run_refuses_what_the_run_would(ra, tmp_path):
    pool = write_pool(tmp_path / "pool.npz", shape=(8, 8, 1))
    ra("train", "method=fgsm_pgi", f"data.generated={pool}", "--dry-run", fails="neither generated")


def test_what_it_cannot_keep_track_of_is_refused(digits, tmp_path):
    with pytest.raises(InputError, match="Indexed"):
        fit(build(), DataLoader(TensorDataset(*examples()), 8))
    with pytest.raises(InputError, match="indices from 100 to 107"):
        fit(build(), DataLoader(TensorDataset(*examples(), 100 + torch.arange(COUNT)), 8))
    with pytest.raises(InputError, match="generated"):
        fit(
            build(),
            ImageData(digits, generated=GeneratedPool(write_pool(tmp_path / "p.npz", shape=(8, 8, 1)))),
        )
    with pytest.raises(InputError, match="GiB"):
        Prior.empty(1_281_167, torch.zeros(1, 3, 224, 224))


def _trained(**options):
    """Without batch statistics, and from a known start, the number of processes decides nothing."""
    images, labels = examples()
    with_known_start(module := build(), images)
    loader = DataLoader(Indexed(TensorDataset(images, labels)), COUNT // options.get("devices", 1))
    return module, fit(module, loader, max_epochs=3, **options)


def test_two_processes_keep_the_same_perturbations_as_one(tmp_path):
    run_process(sys.executable, __file__, cwd=tmp_path)
    (first, kept), (second, also_kept) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert same_tensors(first, second) and torch.equal(kept, also_kept)
    alone, _ = _trained()
    torch.testing.assert_close(first, alone.state_dict(), atol=1e-4, rtol=0)
    assert (kept != alone.prior.perturbations).float().mean() < 0.01


if __name__ == "__main__":
    shared, done = _trained(devices=2, strategy="ddp")
    torch.save((shared.state_dict(), shared.prior.perturbations), f"rank{done.global_rank}.pt")
