"""Pictures of attacks, gradients and loss surfaces, and latency. No test reads a real clock."""

import copy
import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from report_support import rows
from support import ROOT, linear_model
from torch import nn

from ra_blocks import (
    InputError,
    evaluate,
    measure_latency,
    plot_attack,
    plot_gradients,
    plot_loss_surface,
    report_figures,
)
from ra_blocks.attacks import PGD
from ra_blocks.evaluation import latency
from ra_blocks.evaluation.corruptions import GROUPS

IMAGES = 0.25 + 0.5 * torch.rand(3, 1, 4, 4, generator=torch.Generator().manual_seed(0))


class Rounding(nn.Module):
    def forward(self, images):
        return (images * 255).round() / 255


def pixels(plot):
    panels = plot.draw(Figure().subplots())
    return [torch.tensor(axes.images[0].get_array().data) for axes in panels if axes.images]


def weight_gap(model):
    """The direction in which class 0 of a linear model with two classes loses."""
    (weight,) = (p.detach() for p in model.parameters() if p.dim() == 2)
    return (weight[1] - weight[0]).view(4, 4)


@pytest.fixture
def clock(monkeypatch):
    """Each pass takes the next of `durations`, and then 4 ms."""
    durations, state = [], {"now": 0.0, "is_running": False}

    def read():
        if state["is_running"]:
            state["now"] += durations.pop(0) if durations else 0.004
        state["is_running"] = not state["is_running"]
        return state["now"]

    monkeypatch.setattr(latency, "perf_counter", read)
    return durations


def test_the_attack_is_shown_with_its_perturbation_and_both_answers():
    model = linear_model(16, 2, 0)
    with torch.no_grad():  # The first image is moved close to the boundary.
        next(p for p in model.parameters() if p.dim() == 1)[1] -= model(IMAGES[:1]).diff().item() + 0.01
    labels = model(IMAGES).argmax(1)
    attacked = PGD(0.2)(model, IMAGES, labels)
    plot = plot_attack(model, IMAGES, labels, attacked, classes=["$a", "$b"])
    clean, change, after = pixels(plot)[:3]
    assert torch.equal(clean, IMAGES[0, 0]) and torch.equal(after, attacked[0, 0])
    assert torch.allclose((change - 0.5) * 0.4, after - clean, atol=1e-6)
    for key, batch in (("clean answer", IMAGES), ("attacked answer", attacked)):
        assert [row[key] for row in plot.data] == [["$a", "$b"][i] for i in model(batch).argmax(1)]
    assert plot.data[0]["clean answer"] != plot.data[0]["attacked answer"]


def test_a_linear_models_gradient_is_its_weights_and_a_masked_one_is_flat():
    model, labels = linear_model(16, 2, 0), torch.zeros(3, dtype=torch.long)
    gap, plot = weight_gap(model), plot_gradients(model, IMAGES, labels)
    expected = (0.5 + gap / gap.square().mean().sqrt() / 6).clamp(0, 1)
    assert torch.allclose(pixels(plot)[3], expected, atol=1e-5)
    norms = model(IMAGES).softmax(1)[:, 1] * gap.norm()
    assert [row["L2 norm"] for row in plot.data] == pytest.approx(norms.tolist(), rel=1e-4)
    assert f"Gradient\nnorm {norms[0]:.2g}" in [axes.get_title() for axes in plot.draw(Figure().subplots())]
    masked = plot_gradients(nn.Sequential(Rounding(), model), IMAGES, labels)
    assert masked.data[0]["share of zeros"] == 1 and (pixels(masked)[3] == 0.5).all()


@pytest.mark.parametrize(("norm", "dual"), [("Linf", 1), ("L2", 2)])
def test_the_surface_reaches_a_linear_models_worst_loss(norm, dual):
    model = linear_model(16, 2, 0)
    plot = plot_loss_surface(model, IMAGES[0], 0, eps=0.1, norm=norm, points=5)
    margin = model(IMAGES[:1]).diff().item() + torch.linspace(-0.1, 0.1, 5) * weight_gap(model).norm(dual)
    along = [row for row in plot.data if row["random direction"] == 0]
    assert [row["loss"] for row in along] == pytest.approx(F.softplus(margin).tolist(), abs=1e-5)
    assert [row["correct"] for row in along] == (margin < 0).tolist()
    masked = plot_loss_surface(nn.Sequential(Rounding(), model), IMAGES[0], 0, eps=0.1, points=3)
    assert "the gradient is zero" in masked.draw(Figure().add_axes((0.1, 0.1, 0.8, 0.8)))[0].get_xlabel()


def test_panels_stay_within_the_axes_that_they_replace():
    figure, plot = Figure(), plot_gradients(linear_model(16, 2, 0), IMAGES, [0, 1, 0])
    for axes in (figure.subplots(1, 2)[1], figure.add_axes((0.6, 0.1, 0.3, 0.3))):
        assert all(panel.get_position().x0 > 0.5 for panel in plot.draw(axes)) and axes not in figure.axes


def test_the_model_is_left_as_it_was(clock):
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), linear_model(16, 2, 0)).train()
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        plot_attack(model, IMAGES, [0, 1, 0], IMAGES), plot_gradients(model, IMAGES, [0, 1, 0])
        (
            plot_loss_surface(model, IMAGES[0], 0, eps=0.1, points=3),
            measure_latency(model, (1, 4, 4), seconds=0),
        )
    assert model.training and all(p.grad is None and p.requires_grad for p in model.parameters())
    assert all(map(torch.equal, weights.values(), model.state_dict().values()))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: plot_gradients(m, IMAGES[0], [0]), r"shape \(N, C, H, W\), not shape \[1, 4, 4\]"),
        (lambda m: plot_gradients(m, IMAGES.repeat(5, 1, 1, 1), [0] * 15), "room for 12 images"),
        (lambda m: plot_gradients(m, 255 * IMAGES, [0] * 3), "Divide"),
        (lambda m: plot_gradients(m, IMAGES, [0, 1]), "labels must be 3"),
        (lambda m: plot_gradients(m, IMAGES, [0, 1, 2]), "the model has 2 classes"),
        (lambda m: plot_gradients(m, IMAGES, [0] * 3, classes=["one"]), "classes has 1 names"),
        (lambda m: plot_attack(m, IMAGES, [0] * 3, IMAGES[:2]), "adversarial has the shape"),
        (lambda m: plot_loss_surface(m, IMAGES, 0, eps=0.1), r"pass images\[0\]"),
        (lambda m: plot_loss_surface(m, IMAGES[0], "cat", eps=0.1), "label must be a whole number"),
        (lambda m: plot_loss_surface(m, IMAGES[0], 0, eps=0), "budget above 0"),
        (lambda m: measure_latency(m, (4, 4)), "channels, height, width"),
        (lambda m: measure_latency(m, (3, 4, 4)), "cannot take images of shape"),
        (lambda m: measure_latency(m, (1, 4, 4), batch_size=0), "batch_size must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call(linear_model(16, 2, 0))


def test_latency_is_the_median_after_warming_up(clock):
    clock += [9, 9, 9, 0.001, 0.002, 0.003, 0.004, 0.5]
    model, sizes = linear_model(16, 2, 0), []
    model.register_forward_hook(lambda _, __, logits: sizes.append((len(logits), logits.requires_grad)))
    found = measure_latency(model, (1, 4, 4), batch_size=7, seconds=0.1)
    assert [found.milliseconds, *found.quartiles] == pytest.approx([3, 2, 4])
    assert sizes[1:] == [(7, False)] * 8 and "a batch of 7 on" in repr(found) and "1 thread)" in repr(found)


def test_a_report_shows_the_clean_images_that_were_attacked(trained, digit_batch):
    images, labels = (part[:40] for part in digit_batch)
    result = evaluate(
        trained, images, labels, eps=0.2, suite="pgd", checks="none", adversarial_dir="r-adversarial"
    )
    result.save("r.json")
    plot = report_figures("r.json")["attacked"]
    shown = torch.stack(pixels(plot)).view(4, 3, 1, 8, 8)
    assert all(any(torch.equal(clean, image) for image in images) for clean in shown[:, 0])
    for column, key in ((0, "clean answer"), (2, "attacked answer")):
        assert [int(row[key]) for row in plot.data] == trained(shown[:, column]).argmax(1).tolist()
    assert max(row["Linf size"] for row in plot.data) <= 0.2 + 1e-6

    saved = torch.load(file := "r-adversarial/00000.pt")
    torch.save(saved | {"example_rows": saved["example_rows"] + 40}, file)
    assert "attacked" not in report_figures("r.json")


def test_one_image_is_shown_under_each_severity(measure):
    stored = np.random.default_rng(0).integers(256, size=(500, 4, 4, 3), dtype=np.uint8)
    np.save("labels.npy", np.arange(500) % 2)
    for types in GROUPS.values():
        np.save(f"{types[0]}.npy", stored)
    result = measure()
    protocol = result.protocol | {"options": {"root": str(Path.cwd())}}
    changes = {"suite": "corruptions", "eps": None, "norm": None, "robust_shares": result.robust.double()}
    result = dataclasses.replace(result, protocol=protocol, metrics={"mean_15": 0.5}, **changes)
    shown = torch.stack(pixels(report_figures(result)["corruption-examples"]))
    assert len(shown) == 5 * len(GROUPS) and np.allclose(255 * shown[:5], stored[::100])


def test_a_report_opens_the_networks_on_request(ra, finished_run, stage, clock, no_figures, unsaved_figures):
    shutil.copytree(finished_run, "sweep/real")
    ra("report", "sweep", "gradients=true", fails="No evaluation has saved its clean images")
    ra("eval", "checkpoint=sweep/real", "suite=pgd", "steps=2", "samples=10", "save_adversarial=true")
    stage("no checkpoint")
    clock += [0.25] * 8
    out = ra("report", "sweep", "latency=3", "gradients=true").out
    assert {row["setting"]: row["latency ms"] for row in rows("results")} == {
        "no checkpoint": "",
        "no variant": "250.0",
    }
    assert "for a batch of 3, on " in out and "The network of no checkpoint was not opened" in out
    assert len(rows("gradients", kind="figures")) == 4 and len(rows("loss-surface", kind="figures")) == 441


def test_a_network_that_cannot_be_had(ra, finished_run):
    run = shutil.copytree(finished_run, "run")
    ra("report", run, "latency=true", fails="latency, which is a batch size, must be a whole number")
    ra("report", run, "latency=1", "device=abacus", fails="device=abacus cannot be used")
    ra("report", run, "gradients=maybe", fails="gradients must be true or false")
    shutil.copy(ROOT / "tests/compatibility/0.1/run/checkpoints/best.ckpt", Path(run, "checkpoints"))
    ra("report", run, "latency=1", fails="is not the one that was scored")
