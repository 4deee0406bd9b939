import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import Then, linear_model

from ra_blocks import Result, evaluate, plot_curves
from ra_blocks.evaluation.corruptions import ALL_TYPES, EXTRA_TYPES
from ra_blocks.evaluation.result import accuracy_interval

QUICK = {"eps": 0.15, "suite": "pgd", "steps": 3, "batch_size": 16}


def test_a_record_round_trips_with_its_protocol(trained, digit_batch, tmp_path):
    result = evaluate(trained, *digit_batch, **QUICK | {"eps": "8/255"}, samples=50, seed=3, budgets=[0.1])
    result.save("r.json")
    saved = json.loads((tmp_path / "r.json").read_text())
    assert Result.load("r.json").to_dict() == saved
    assert (saved["format_version"], saved["suite"], saved["eps"], saved["samples"]) == (
        1,
        "pgd",
        8 / 255,
        50,
    )
    assert saved["attacks"][0]["settings"]["step_size"] == pytest.approx(16 / 255 / 3)
    assert saved["protocol"]["seed"] == 3 and len(saved["protocol"]["weights_sha256"]) == 64

    plot_curves({"costs $5 or $x^": result}, "curve.png")
    assert Image.open("curve.png").size == (825, 540)
    for change, message in (
        ({"format_version": 2}, "format version 2"),
        ({"samples": 3}, "is damaged"),
    ):
        (tmp_path / "r.json").write_text(json.dumps(saved | change))
        with pytest.raises(ValueError, match=rf"r\.json.*{message}"):
            Result.load("r.json")


def test_the_worst_class():
    images = torch.tensor([[0.9, 0.1], [0.55, 0.45], [0.1, 0.9], [0.2, 0.8], [0.45, 0.55], [0.0, 1.0]])
    result = evaluate(lambda x: x, images, [0, 0, 1, 1, 1, 1], eps=0.1, suite="pgd")
    assert result.class_accuracies == {0: 0.5, 1: 0.75} and result.to_dict()["worst_class_accuracy"] == 0.5


def test_a_warnings_code_decides_and_not_its_wording(trained, digit_batch, tmp_path):
    result = evaluate(Then(trained, lambda z: z.softmax(1)), *digit_batch, **QUICK, samples=20)
    assert [result.warning_codes[doubt] for doubt in result.doubts] == ["weakening_head"]
    saved = result.to_dict()
    for name, content in {
        "reworded": saved | {"warnings": ["Too high."], "warning_codes": {"Too high.": "weakening_head"}},
        "harmless": saved | {"warning_codes": {}},
        "earlier": {key: value for key, value in saved.items() if key != "warning_codes"},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
        assert Result.load(name).is_suspect == (name != "harmless")


def test_the_interval_is_wilsons():
    """Newcombe 1998, Table I."""
    assert accuracy_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_a_subset_of_a_sorted_file_covers_the_classes(trained, digit_batch):
    order = digit_batch[1].argsort()
    x, y = (tensor[order] for tensor in digit_batch)
    one, again, other = (
        evaluate(trained, x, y, eps=0, samples=30, **seeds)
        for seeds in ({}, {"seed": 1}, {"sampling_seed": 1})
    )
    assert one.labels.bincount().tolist() == [3] * 10
    assert torch.equal(one.indices, again.indices) and not torch.equal(one.indices, other.indices)
    assert evaluate(trained, x, y, eps=0, samples=30, sampling="first").indices.tolist() == list(range(30))


def test_a_killed_evaluation_goes_on_or_refuses(trained, digit_batch):
    def die_halfway(fraction):
        if fraction >= 0.5:
            raise KeyboardInterrupt

    x, y = digit_batch
    with pytest.raises(KeyboardInterrupt):
        evaluate(trained, x, y, **QUICK, progress_dir="p", on_progress=die_halfway)
    for message, model, images, change in [
        ("eps", trained, x, {"eps": 0.1}),
        ("options", trained, x, {"steps": 4}),
        ("weights", linear_model(64, 10), x, {}),
        ("model outputs", Then(trained, before=lambda x: x * 0.9), x, {}),
        ("images", trained, x * 0.9, {}),
    ]:
        with pytest.raises(ValueError, match=f"other.*{message}"):
            evaluate(model, images, y, **QUICK | change, progress_dir="p")
    chunks = []
    resumed = evaluate(trained, x, y, **QUICK, progress_dir="p", on_progress=chunks.append)
    unbroken = evaluate(trained, x, y, **QUICK)
    assert chunks == pytest.approx([3 / 6, 4 / 6, 5 / 6])
    assert resumed.to_dict() | {"seconds": 0} == unbroken.to_dict() | {"seconds": 0}


def test_saved_images_bear_the_verdicts_out(trained, digit_batch, tmp_path):
    x, y = digit_batch
    result = evaluate(
        trained, x, y, eps=0.15, batch_size=32, samples=200, budgets=[0.3], adversarial_dir="adv"
    )
    parts = [torch.load(path, weights_only=True) for path in sorted((tmp_path / "adv").iterdir())]
    images, indices = (torch.cat([part[key] for part in parts]) for key in ("images", "indices"))
    assert (images - x[indices]).abs().max() <= 0.15 + 1e-6
    assert torch.equal(trained(images).argmax(1) == y[indices], result.robust)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: ((x - 0.5) / 0.25, y), "normalise inside"),
        (lambda x, y: (x * 255, y), "Divide 0–255"),
        (lambda x, y: ((x * 255).byte(), y), "/ 255"),
        (lambda x, y: (x * torch.nan, y), "NaN"),
        (lambda x, y: (x, y + 1), "from 0 to 9"),
        (lambda x, y: (x, y - 1), "from 0 to 9"),
        (lambda x, y: (x, y[:5]), "one for each image"),
        (lambda x, y: (x, torch.eye(10)[y]), "argmax"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: (x[:, :, :5], y), "cannot take images of shape"),
    ],
)
def test_bad_input_is_refused_with_the_remedy(trained, digit_batch, change, message):
    with pytest.raises(ValueError, match=message):
        evaluate(trained, *change(*digit_batch), eps=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "auto-attack"}, "Did you mean 'autoattack'"),
        ({"steps": 5}, "no option 'steps'"),
        ({"eps": None}, "eps"),
    ],
)
def test_bad_settings_are_refused(trained, digit_batch, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(trained, *digit_batch, **{"eps": 0.1} | options)


def test_rounding_error_and_numpy_are_accepted(trained, digit_batch):
    x, y = digit_batch
    assert evaluate(trained, (x.double() - 3e-8).numpy(), y.numpy(), eps=0).clean_accuracy > 0.9


@pytest.fixture
def corrupted(tmp_path):
    """Ten images whose bright channel is their class. Severity s ruins s; the extra types ruin all."""
    labels = np.arange(10) % 3
    clean = np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[labels][:, None, None], (10, 4, 4, 3))
    np.save(tmp_path / "labels.npy", np.tile(labels, 5).astype(np.uint8))
    for name in ALL_TYPES:
        ruined = [np.arange(10) < (10 if name in EXTRA_TYPES else severity) for severity in range(1, 6)]
        blocks = [np.where(rows[:, None, None, None], np.roll(clean, 1, 3), clean) for rows in ruined]
        np.save(tmp_path / f"{name}.npy", np.concatenate(blocks))
    model = Then(torch.nn.Identity(), lambda x: x.mean((2, 3)))
    return model, torch.tensor(clean).permute(0, 3, 1, 2) / 255, torch.tensor(labels)


def test_corruptions_by_type_severity_and_group(corrupted, tmp_path):
    result = evaluate(*corrupted, suite="corruptions", root=tmp_path, batch_size=1)
    assert result.clean_accuracy == 1 and result.eps is None
    assert result.metrics["by_type_and_severity"]["fog"] == pytest.approx([0.9, 0.8, 0.7, 0.6, 0.5])
    assert result.metrics["mean_15"] == pytest.approx(0.7) == result.robust_accuracy
    assert result.metrics["correct_under_all"] == 0
    result.save("result.json")
    assert Result.load("result.json").robust_accuracy == pytest.approx(0.7)
    assert result.metrics["mean_19"] == pytest.approx(0.7 * 15 / 19)
    assert result.metrics["by_group"]["noise"] == pytest.approx(0.7 * 3 / 4)
    assert result.metrics["by_severity"]["5"] == pytest.approx(0.5 * 15 / 19)


def test_corruption_files_are_checked(corrupted, tmp_path):
    model, x, y = corrupted
    (tmp_path / "spatter.npy").unlink()
    with pytest.raises(FileNotFoundError, match=r"spatter\.npy.*types=standard"):
        evaluate(*corrupted, suite="corruptions", root=tmp_path)
    options = {"suite": "corruptions", "root": tmp_path, "types": "standard"}
    assert "mean_19" not in evaluate(*corrupted, **options).metrics
    with pytest.raises(ValueError, match="published order"):
        evaluate(model, x, y.roll(1), **options)
    (tmp_path / "fog.npy").write_bytes((tmp_path / "fog.npy").read_bytes()[:300])
    with pytest.raises(ValueError, match=r"fog\.npy is cut short"):
        evaluate(*corrupted, **options)


def test_settings_from_numpy_are_saved(trained, digit_batch):
    numbers = dict.fromkeys(("seed", "sampling_seed", "batch_size", "samples", "steps"), np.int64(3))
    evaluate(trained, *digit_batch, eps=np.float32(0.1), suite="pgd", **numbers).save("r.json")
    assert Result.load("r.json").protocol["seed"] == 3
