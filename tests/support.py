"""Small networks and files in the real layouts, for the tests to share."""

import inspect
import io
import os
import pickle
import random
import re
import struct
import tarfile
from pathlib import Path

import numpy as np
import torch
from lightning import Trainer
from PIL import Image
from torch import nn

import lightning_modules
from ra_blocks import NetworkSpec

ROOT = Path(__file__).parent.parent

_EXPORTED = [getattr(lightning_modules, name) for name in lightning_modules.__all__]
METHODS = [kind for kind in lightning_modules.Method.__subclasses__() if kind in _EXPORTED]
METHODS = [kind for kind in METHODS if not kind.needs_indices]
"""Every method of ours that trains on plain batches. A new one joins these tests once it is exported."""
MULTI_STEP = [kind for kind in METHODS if {"start", "steps"} <= inspect.signature(kind).parameters.keys()]

TINY = NetworkSpec(depths=(1, 1), widths=(8, 16), stem_width=8, in_chans=1, input_size=(8, 8))
TINY_MODEL = ["model.depths=[1,1]", "model.widths=[8,16]"]
QUICK = [
    *TINY_MODEL,
    "data.train_size=128",
    "data.val_size=20",
    "trainer.max_epochs=1",
    "validation.steps=1",
    "eval.samples=11",
    "eval.suite=pgd",
]
LEARNS = [*QUICK, "data.train_size=null", "trainer.max_epochs=4", "method.steps=1", "eps=0.01"]
LEARNS += ["data.batch_size=32", "eval.samples=50"]
"""Enough to beat the majority class, so that the run has nothing to warn of."""


def quiet_trainer(*, callbacks=(), **options):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": None if callbacks else False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(callbacks=list(callbacks), **defaults | options)


def fit(method, data, *, ckpt_path=None, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(method, data, ckpt_path=ckpt_path)
    return trainer


def linear_model(features, classes, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(features, classes)).eval()


def smooth_mlp(classes=10, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.SiLU(), nn.Linear(32, classes))


class Then(nn.Module):
    """A model with something done to its input or output."""

    def __init__(self, model, after=lambda z: z, before=lambda x: x):
        super().__init__()
        self.model, self.after, self.before = model, after, before

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def snapshot(model):
    """Everything that an attack must leave as it was."""
    return (
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        [module.training for module in model.modules()],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


class RunsCode:
    """Unpickling this creates `marker`."""

    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


WEB_PAGE = b"<!DOCTYPE html>\n<html><body>Sign in to continue</body></html>"


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def random_images(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def save_image(path, size=(8, 8), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(*size, 3, seed=seed)).save(path, **options)


def class_folders(root, splits=("train", "test"), classes=("cat", "dog"), count=6, size=(8, 8), suffix="png"):
    for s, split in enumerate(splits):
        for c, name in enumerate(classes):
            for i in range(count):
                save_image(root / split / name / f"{i}.{suffix}", size, seed=1000 * s + 100 * c + i)
    return root


def cifar_arrays(classes):
    """(images as N×3×32×32, labels) for train and test."""
    return [(pixels(n, 3, 32, 32, seed=n), np.arange(n) * 7 % classes) for n in (40, 10)]


def mnist_files():
    files = {}
    for name, count in (("train", 30), ("t10k", 10)):
        images = struct.pack(">4i", 2051, count, 28, 28) + pixels(count, 28, 28, seed=count).tobytes()
        files[f"{name}-images-idx3-ubyte"] = images
        files[f"{name}-labels-idx1-ubyte"] = struct.pack(">2i", 2049, count) + bytes(range(10)) * (
            count // 10
        )
    return files


def cifar_files(classes, form):
    """The files of CIFAR-10 or -100, by their paths in the published archives."""
    (images, labels), test = cifar_arrays(classes)
    batches = {"train": (images, labels), "test": test}
    if classes == 10 and form != "parquet":
        batches = {
            f"data_batch_{i + 1}": (images[8 * i : 8 * i + 8], labels[8 * i : 8 * i + 8]) for i in range(5)
        }
        batches["test_batch"] = test
    files = {}
    for name, (x, y) in batches.items():
        if form == "python":
            content = {
                "data": x.reshape(len(x), -1),
                "labels" if classes == 10 else "fine_labels": y.tolist(),
            }
            folder = "cifar-10-batches-py" if classes == 10 else "cifar-100-python"
            files[f"{folder}/{name}"] = pickle.dumps(
                content | {"coarse_labels": (y // 5).tolist()}, protocol=2
            )
        elif form == "binary":
            columns = [y[:, None]] if classes == 10 else [y[:, None] // 5, y[:, None]]
            folder = "cifar-10-batches-bin" if classes == 10 else "cifar-100-binary"
            files[f"{folder}/{name}.bin"] = (
                np.hstack([*columns, x.reshape(len(x), -1)]).astype(np.uint8).tobytes()
            )
        else:
            folder = "plain_text" if classes == 10 else "cifar100"
            files[f"{folder}/{name}-00000-of-00001.parquet"] = _parquet(
                x, y, "label" if classes == 10 else "fine_label"
            )
    return files


def _parquet(images, labels, column):
    import pyarrow
    import pyarrow.parquet

    cells = []
    for image in images:
        Image.fromarray(image.transpose(1, 2, 0)).save(encoded := io.BytesIO(), "PNG")
        cells.append({"bytes": encoded.getvalue(), "path": None})
    pyarrow.parquet.write_table(pyarrow.table({"img": cells, column: labels}), file := io.BytesIO())
    return file.getvalue()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_archive(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_cifar10_1(root):
    np.save(root / "cifar10.1_v6_data.npy", pixels(10, 32, 32, 3))
    np.save(root / "cifar10.1_v6_labels.npy", np.arange(10, dtype=np.int32))


def write_tiny_imagenet(root):
    top, wnids = root / "tiny-imagenet-200", ["n09", "n01", "n05"]
    for c, wnid in enumerate(wnids):
        for i in range(4):
            save_image(top / "train" / wnid / "images" / f"{wnid}_{i}.JPEG", (64, 64), seed=10 * c + i)
        (top / "train" / wnid / f"{wnid}_boxes.txt").write_text("boxes")
    for i in range(12):
        save_image(top / "val" / "images" / f"val_{i}.JPEG", (64, 64), seed=100 + i)
    Image.fromarray(pixels(64, 64)).save(top / "val" / "images" / "val_0.JPEG")
    lines = [f"val_{i}.JPEG\t{wnids[i % 3]}\t0\t0\t63\t63\n" for i in range(12)]
    (top / "val" / "val_annotations.txt").write_text("".join(lines))
    (top / "wnids.txt").write_text("\n".join(wnids))
    save_image(top / "test" / "images" / "test_0.JPEG", (64, 64))
    return top


def write_pool(path, count=50, shape=(32, 32, 3), classes=10, seed=0):
    np.savez(path, image=pixels(count, *shape, seed=seed), label=np.sort(np.arange(count) % classes))
    return path


PAPERS = re.findall(r"^\| (?:Figure|Table) \d.*", (ROOT / "docs/papers.md").read_text(), re.MULTILINE)
"""The manual's row for each table and figure of the papers."""


def missing_files(row, report):
    names = re.findall(r"`((?:figures|tables)/[^`]+)`", row)
    assert names
    return [name for name in names if not list(Path(report).glob(f"{name}.*"))]
