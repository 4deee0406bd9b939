"""Seeded damage to each kind of file. RA_BLOCKS_FUZZ sets the number of cases."""

import io
import json
import math
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import (
    ROOT,
    cifar_files,
    pixels,
    save_image,
    write_archive,
    write_files,
    write_tiny_imagenet,
)

from lightning_modules.data import GeneratedPool, read_cifar10, read_image_list, read_tiny_imagenet
from ra_blocks import InputError, NetworkSpec, Result, load_model
from ra_blocks.report import write_report
from ra_blocks.search import load_space, open_table

CASES = int(os.environ.get("RA_BLOCKS_FUZZ", 25))
RELEASED = ROOT / "tests/compatibility/0.1"
EVALUATION = "run/evaluations/pgd-Linf-0.4-8940c54e"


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
def readers(small_table_file):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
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
        rendered |= {
            picture.name for section in report.sections for picture in section.pictures if picture.png
        }
    assert 0 < accepted < CASES and figure in rendered
