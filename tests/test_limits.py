"""Input past the limits, and seeded damage to each kind of file. RA_BLOCKS_FUZZ sets the number of cases."""

import io
import json
import os
import random
import shutil
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    QUICK,
    ROOT,
    cifar_files,
    class_folders,
    pixels,
    save_image,
    write_archive,
    write_files,
    write_tiny_imagenet,
)

from lightning_modules.data import GeneratedPool, read_cifar10, read_image_list, read_tiny_imagenet
from lightning_modules.data.image_files import ImageFiles
from ra_blocks import NetworkSpec, RaNet, Result, load_model
from ra_blocks.report import sections, write_report
from ra_blocks.search import load_space, open_table
from ra_blocks.yaml_files import read_yaml

CASES = int(os.environ.get("RA_BLOCKS_FUZZ", 25))
RELEASED = ROOT / "tests/compatibility/0.1"


def test_a_network_too_large(ra):
    with pytest.raises(ValueError, match="over the limit of 5,000,000,000"):
        RaNet(NetworkSpec(depths=[1000], widths=[30_000]))
    ra("train", "data.size=4000", fails="from 1 to 512")


def test_images_too_large_or_too_thin():
    save_image(Path("big.png"))
    data = Path("big.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    Path("big.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    Image.new("L", (60_000, 1)).save("thin.png")
    for name, message in (("big.png", "exceeds limit of 250000000"), ("thin.png", "too thin")):
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            ImageFiles([name], size=224)[torch.tensor([0])]


@pytest.mark.parametrize("read", [read_cifar10, open_table])
def test_an_archive_that_claims_too_much(read):
    entry = tarfile.TarInfo("cifar10.jsonl")
    entry.size = 2**36
    Path("big.tar").write_bytes(entry.tobuf() + bytes(4096))
    with pytest.raises(ValueError, match="over the limit of"):
        read("big.tar")


@pytest.mark.parametrize("read", [load_model, read_tiny_imagenet, GeneratedPool])
def test_a_zip_file_that_claims_too_much(read):
    with zipfile.ZipFile("big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("image.npy", b"x")
        archive.filelist[0].file_size = 2**41
    with pytest.raises(ValueError, match="over the limit of"):
        read("big.zip")


def test_an_archive_writes_nowhere(tmp_path):
    Path("in/side").mkdir(parents=True)
    files = {f"../{name}": content for name, content in cifar_files(10, "binary").items()}
    write_archive(Path("in/side/c.tar.gz"), files | {f"{tmp_path}/escaped": b"x"})
    assert len(read_cifar10("in/side/c.tar.gz").train) == 40
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["c.tar.gz"]


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (NetworkSpec.load, '{"depths":' + "[" * 70 + "]" * 70 + "}"),
        (read_yaml, "a: " + "[" * 100 + "]" * 100),
        (read_yaml, "a: &a [*a]"),
        (read_yaml, "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))),
    ],
    ids=["json", "yaml", "circle", "aliases"],
)
def test_nesting(read, text):
    Path("deep").write_text(text)
    with pytest.raises(ValueError, match="over the limit of 64 levels"):
        read("deep")


EXPERIMENT = "# @package _global_\n\neps: 0.25\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (EXPERIMENT.replace("\n", "\r\n").encode(), None),
        (EXPERIMENT.encode("utf-8-sig"), "byte-order mark"),
        (EXPERIMENT.encode("utf-16"), "byte-order mark"),
        (f"{EXPERIMENT}# é".encode("latin-1"), "not UTF-8"),
        (b"eps: 0.25", "needs `# @package _global_`"),
        (EXPERIMENT.replace("eps", "epss").encode(), "Did you mean 'eps'"),
    ],
)
def test_config_files_as_people_save_them(ra, data, message):
    write_files(Path("my conf, é=1"), {"experiment/mine.yaml": data})
    out = ra(
        "train",
        "--config-dir",
        "my conf, é=1",
        "experiment=mine",
        *([] if message else ["--cfg"]),
        fails=message,
    ).out
    assert message or "\neps: 0.25\n" in out


@pytest.mark.slow
def test_awkward_paths_through_every_command(ra):
    top = Path("é, a=b $x")
    class_folders(top / "data")
    settings = [s for s in QUICK if not s.startswith(("data.", "model."))] + [
        "data=folder",
        f"data.root={top}/data",
    ]
    (top / "space.yaml").write_text("choices: {stages: [1], width1: [2, 4]}")
    ra("search", *settings, f"space={top}/space.yaml", "queries=1", f"output_dir={top}/search")
    ra(
        "train",
        "-m",
        *settings,
        "model=spec",
        f"model.path={top}/search/best.json",
        "seed=0,1",
        f"output_dir={top}/sweep",
    )
    ra("export", f"checkpoint={top}/sweep/seed=1", f"output_dir={top}/export")
    assert "Left out" not in ra("report", top / "sweep/seed=0", top / "sweep", f"output_dir={top}/report").out
    assert load_model(top / "export").spec.depths == (1,) and (top / "report/index.html").exists()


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
    holder[key] = rng.choice([None, -1, 0, 1e300, 10**30, "x", [], {}, [[]], True, ...])
    if holder[key] is ...:
        del holder[key]
    return json.dumps(content).encode()


def _everything(splits):
    return [split.in_memory() for split in splits.present().values()]


@pytest.fixture
def readers(small_table_file, monkeypatch):
    monkeypatch.setattr(sections, "STUDIES_WITH_FIGURES", 0)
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
        "run/result.json": lambda path: (write_report("run"), Result.load(path), open_table("run")),
        "run/config.yaml": lambda _: write_report("run"),
        "run/metrics.csv": lambda _: write_report("run"),
    }


@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused_in_words(readers):
    crashes = {}
    for name, read in readers.items():
        whole, rng, refused = Path(name).read_bytes(), random.Random(name), 0
        read(name)
        for case in range(CASES):
            damage = damaged_values if ".json" in name and case % 3 else damaged_bytes
            Path(name).write_bytes(damage(whole, rng))
            try:
                read(name)
            except (ValueError, FileNotFoundError):
                refused += 1
            except Exception as error:
                crashes[name, repr(error)[:120]] = case
        Path(name).write_bytes(whole)
        assert refused or name.startswith("run/"), name
    assert crashes == {}
