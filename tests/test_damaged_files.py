"""Damaged files of every kind: chosen faults with their messages, and then seeded damage.

RA_BLOCKS_FUZZ sets the number of seeded cases.
"""

import gzip
import io
import json
import math
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from support import (
    ROOT,
    TINY,
    WEB_PAGE,
    RunsCode,
    cifar_files,
    pixels,
    save_image,
    write_archive,
    write_files,
    write_pool,
    write_tiny_imagenet,
)

from lightning_modules.data import (
    GeneratedPool,
    ImageData,
    read_cifar10,
    read_cifar100,
    read_image_list,
    read_mnist,
    read_svhn,
    read_tiny_imagenet,
)
from ra_blocks import InputError, NetworkSpec, RaNet, Result, TimmClassifier, export_model, load_model
from ra_blocks.report import write_report
from ra_blocks.search import load_space, open_table

CASES = int(os.environ.get("RA_BLOCKS_FUZZ", 25))
RELEASED = ROOT / "tests/compatibility/0.1"
EVALUATION = "run/evaluations/pgd-Linf-0.4-8940c54e"


@pytest.fixture
def released():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)


def test_damaged_cifar_is_named(tmp_path):
    files, archive = cifar_files(10, "python"), tmp_path / "cifar-10-python.tar.gz"
    whole = write_archive(archive, files).read_bytes()
    for content, cause in (
        (whole[:60_000], "cut short"),
        (whole[:-6], "cut short"),
        (WEB_PAGE, "a web page"),
    ):
        archive.write_bytes(content)
        with pytest.raises(InputError, match=rf"cifar-10-python\.tar\.gz is {cause}"):
            read_cifar10(tmp_path)

    batch = write_files(tmp_path, files) / "cifar-10-batches-py/data_batch_3"
    code = pickle.dumps({"data": RunsCode(tmp_path / "ran")})
    for content, cause in (
        (batch.read_bytes()[:999], "cut short"),
        (WEB_PAGE, "web page"),
        (code, "would run"),
    ):
        batch.write_bytes(content)
        with pytest.raises(InputError, match=f"data_batch_3.*{cause}"):
            read_cifar10(tmp_path)
    assert not (tmp_path / "ran").exists()
    batch.unlink()
    with pytest.raises(FileNotFoundError, match="lacks data_batch_3"):
        read_cifar10(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"data\.download=true"):
        read_cifar100(tmp_path)


def test_an_archive_that_is_damaged_after_it_was_listed(tmp_path):
    shutil.make_archive("tiny", "zip", write_tiny_imagenet(tmp_path / "plain").parent)
    splits = read_tiny_imagenet("tiny.zip")
    (tmp_path / "tiny.zip").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"tiny\.zip is cut short"):
        ImageData(splits)


def test_bad_pools_are_named(tmp_path, digits):
    whole = write_pool(tmp_path / "size.npz").read_bytes()
    write_pool(tmp_path / "labels.npz", shape=(8, 8, 1), classes=11)
    (tmp_path / "cut.npz").write_bytes(whole[:5000])
    (tmp_path / "page.npz").write_bytes(WEB_PAGE)
    np.savez(tmp_path / "keys.npz", x=np.zeros(1))
    np.savez(tmp_path / "objects.npz", image=np.array([{}]), label=np.zeros(1, int))
    causes = {
        "size": r"has \(C, H, W\) = \(3, 32, 32\)",
        "labels": "0 to 10",
        "cut": "cut short",
        "page": "web page",
        "keys": "`image`",
        "objects": "integers",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=rf"{name}\.npz.*{cause}"):
            ImageData(digits, generated=GeneratedPool(f"{name}.npz"))


@pytest.mark.parametrize(
    ("read", "name", "content", "cause"),
    [
        (read_mnist, "train-images-idx3-ubyte", WEB_PAGE, "a web page"),
        (read_mnist, "train-images-idx3-ubyte.gz", gzip.compress(bytes(99))[:-9], "cut short"),
        (read_svhn, "train_32x32.mat", WEB_PAGE, "a web page"),
    ],
    ids=["mnist", "packed mnist", "svhn"],
)
def test_damaged_digits_are_named(read, name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is {cause}"):
        read(".")


@pytest.mark.parametrize("description", ["spec", {"kind": "spec"}])
def test_a_damaged_description_is_named_with_and_without_a_network(description):
    weights = {f"model.{name}": tensor for name, tensor in RaNet(TINY).state_dict().items()}
    torch.save({"ra_blocks": {"format_version": 1, "model": description}, "state_dict": weights}, "c.ckpt")
    for into in (None, RaNet(TINY)):
        with pytest.raises(InputError, match=r"Cannot load c\.ckpt: its description"):
            load_model("c.ckpt", into=into)


def test_a_timm_folder_with_damaged_weights(tmp_path):
    export_model(TimmClassifier("test_resnet"), "out")
    (tmp_path / "out/model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="cannot fetch or read the files of 'local-dir:out'"):
        TimmClassifier("local-dir:out", pretrained=True)


def edit(name, change):
    change(content := json.loads(Path(name).read_text()))
    Path(name).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda r: r.pop("passes"), "it lacks passes"),
        (lambda r: r.update(samples=3), "its per-image lists differ in length"),
        (
            lambda r: r["images"].update(clean="x" + r["images"]["clean"][1:]),
            "its verdicts are not all 0 or 1",
        ),
    ],
)
def test_a_damaged_result_says_in_words_what_is_wrong(released, change, reason):
    edit(f"{EVALUATION}.json", change)
    with pytest.raises(InputError, match=rf"is damaged: {reason}\."):
        Result.load(f"{EVALUATION}.json")


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("run/result.json", lambda r: r["context"]["model"].pop("macs"), "lacks context.model.macs"),
        ("run/result.json", lambda r: r["metrics"].update({"pgd-20": 3}), "metrics.pgd-20 is 3"),
        ("run/result.json", lambda r: r.update(suite="corruptions"), "lacks metrics.mean_15"),
        ("run/result.json", lambda r: r.update(suite="nares", metrics={"fgsm": 1}), "metrics.fgsm is 1"),
        (f"{EVALUATION}.json", lambda r: r["curve"][0].update(robust_accuracy=2), "curve.0.robust_accuracy"),
        (f"{EVALUATION}.json", lambda r: r["context"].update(split=[]), "context.split is []"),
        (f"{EVALUATION}.json", lambda r: r["images"].update(labels=[None] * 20), "images.labels"),
        (
            "search/search.json",
            lambda r: r["trials"][1].update(value=None),
            "trials.1 is finished and has no",
        ),
        (f"{EVALUATION}.json", lambda r: r["images"].update(labels=[0.5] * 20), "images.labels.0 is 0.5"),
        ("table-search/search.json", lambda r: r["optima"].pop("val_fast"), "optima lacks the objective"),
        ("table-search/search.json", lambda r: r["runs"][0]["metrics"].clear(), "runs.0.metrics lacks"),
        ("table-search/search.json", lambda r: r["runs"][1].update(queries=1), "runs.1.improvements"),
        ("table-search/analyses.json", lambda r: r["points"]["macs"].pop(), "points.macs does not have"),
        ("table-search/analyses.json", lambda r: r["boxes"].pop("macs"), "lacks boxes.macs"),
        ("table-search/analyses.json", lambda r: r["spearman"]["accuracies"]["matrix"].pop(), "a row and a"),
    ],
)
def test_a_damaged_record_is_named_with_its_fault_and_the_rest_is_reported(
    released, unsaved_figures, name, change, reason
):
    edit(name, change)
    report = write_report(Path(name).parts[0], "report")
    ((path, state, message),) = report.problems
    assert (path, state) == (Path(name), "damaged") and name in message and reason in message
    assert report.sections


def test_damaged_adversarial_images_cost_only_their_figure(released, unsaved_figures):
    file = Path(f"{EVALUATION}-adversarial/00000.pt")
    saved = torch.load(file)
    torch.save(saved | {"labels": saved["labels"][:3]}, file)
    report = write_report(f"{EVALUATION}.json", "report")
    assert [problem.path for problem in report.problems] == [file]
    assert {path.stem for path in Path("report/figures").iterdir()} == {"budgets", "classes"}


def damaged_bytes(data, rng):
    start = rng.choice(
        [
            rng.randrange(len(data)),
            rng.randrange(min(len(data), 200)),
            max(len(data) - 1 - rng.randrange(200), 0),
        ]
    )
    return rng.choice(
        [data[:start], data[:start] + rng.randbytes(1) + data[start + 1 :], data[:start] + data[start + 9 :]]
    )


def damaged_values(data, rng):
    """Sound JSON, with one value replaced or removed."""
    content = holder = json.loads(data)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.75):
            break
        holder = holder[key]
    holder[key] = rng.choice([None, -1, 0, 0.5, 1e300, 10**30, math.nan, "x", [], {}, [[]], True, ...])
    if holder[key] is ...:
        del holder[key]
    return json.dumps(content).encode()


def damaged_cell(data, rng):
    """A sound CSV file, with one cell replaced."""
    rows = [line.split(b",") for line in data.splitlines()]
    row = rng.choice(rows)
    row[rng.randrange(len(row))] = rng.choice([b"", b"-1", b"0.5", b"1e17", b"1e300", b"nan", b"inf", b"x"])
    return b"\n".join(map(b",".join, rows))


def _everything(splits):
    return [split.in_memory() for split in splits.present().values()]


@pytest.fixture
def readers(released, small_table_file):
    write_archive(Path("cifar.tar.gz"), cifar_files(10, "python"))
    write_files(Path(), cifar_files(10, "python") | {"labels.csv": b"file,label\na.png,1\n"})
    save_image(Path("a.png"))
    shutil.make_archive("tiny", "zip", write_tiny_imagenet(Path("t")).parent)
    np.savez(pool := io.BytesIO(), image=pixels(3, 8, 8, 3), label=np.arange(3))
    write_files(
        Path(), {"pool.npz": pool.getvalue(), "one.jsonl": small_table_file.read_bytes().splitlines()[0]}
    )
    write_archive(Path("table.tgz"), {"cifar10.jsonl": Path("one.jsonl").read_bytes()})
    return {
        "spec.json": NetworkSpec.load,
        "space.yaml": load_space,
        "one.jsonl": open_table,
        "table.tgz": open_table,
        "cifar.tar.gz": read_cifar10,
        "cifar-10-batches-py/test_batch": lambda _: read_cifar10("."),
        "tiny.zip": lambda path: _everything(read_tiny_imagenet(path)),
        "pool.npz": lambda path: GeneratedPool(path).check((3, 8, 8), 10),
        "labels.csv": lambda _: read_image_list("."),
        "a.png": lambda _: _everything(read_image_list(".", size=8, resize=None)),
        "run/checkpoints/best.ckpt": load_model,
        "export/config.json": lambda _: load_model("export"),
        "export/model.safetensors": load_model,
        "run/result.json": lambda path: (open_table("run"), Result.load(path)),
    }


def damage_in_turn(name):
    """Yield the number of each case while the file is damaged, and then restore it."""
    whole, rng = Path(name).read_bytes(), random.Random(name)
    by_suffix = {".json": damaged_values, ".jsonl": damaged_values, ".csv": damaged_cell}
    for case in range(CASES):
        damage = by_suffix.get(Path(name).suffix, damaged_bytes) if case % 3 else damaged_bytes
        Path(name).write_bytes(damage(whole, rng))
        yield case
    Path(name).write_bytes(whole)


def test_a_damaged_file_is_read_or_refused_in_words(readers):
    crashes = {}
    for name, read in readers.items():
        refused = 0
        read(name)
        for case in damage_in_turn(name):
            try:
                read(name)
            except InputError:
                refused += 1
            except Exception as error:
                crashes[name, repr(error)[:120]] = case
        assert refused, name
    assert crashes == {}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("run/result.json", "classes"),
        ("run/config.yaml", "classes"),
        ("run/metrics.csv", "training"),
        (f"{EVALUATION}.json", "budgets"),
        (f"{EVALUATION}-adversarial/00000.pt", "attacked"),
        ("search/search.json", "front-macs"),
        ("table-search/search.json", "search"),
        ("table-search/analyses.json", "boxes-params"),
    ],
)
def test_a_damaged_record_is_reported_or_left_out_by_name(name, figure, monkeypatch):
    """Every case draws its figures. Rendering is slow, so it is done for each tenth that is accepted."""
    folder = Path(name).parts[0]
    unrelated = [part for part in ("trials", "evaluations", "analyses.json") if part not in name]
    shutil.copytree(RELEASED / folder, folder, ignore=shutil.ignore_patterns(*unrelated))
    accepted, rendered = 0, set()
    for case in damage_in_turn(name):
        with monkeypatch.context() as patch:
            if accepted % 10:
                patch.setattr(Figure, "savefig", lambda *_, **__: None)
            report = write_report(f"{EVALUATION}.json" if EVALUATION in name else folder, "report")
        for problem in report.problems:
            assert (problem.path, problem.state) == (Path(name), "damaged"), case
            assert name in problem.message, case
        accepted += not report.problems
        rendered |= {path.stem for path in Path("report/figures").glob("*.png") if path.stat().st_size}
    assert 0 < accepted < CASES and figure in rendered
