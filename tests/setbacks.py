"""Small runs, and the things that go wrong with them."""

import os
import signal
import zipfile

import torch
from support import QUICK

from lightning_modules.cli import main
from ra_blocks import Result

RUN = ["train", *QUICK, "method=fast_at", "eps=0.05", "data.batch_size=32", "trainer.max_epochs=3"]
RUN += ["trainer.accelerator=cpu", "output_dir=run"]
FILES = [
    *RUN,
    "data=folder",
    "data.root=images",
    "data.train_size=null",
    "data.val_size=4",
    "data.batch_size=4",
]
FILES += ["data.workers=0", "eval.samples=4"]
STREAMED = [*FILES, "data.resized_crop=true"]


def cut_after(steps, step, command=RUN):
    steps.at[step] = lambda: os.kill(os.getpid(), signal.SIGTERM)
    assert main(command) == 143
    steps.clear()


def events(run="run"):
    return " ".join(Result.load(f"{run}/result.json").context["training"]["events"])


def weights(run="run", name="last"):
    return torch.load(f"{run}/checkpoints/{name}.ckpt", weights_only=True)["state_dict"]


def zero_a_tensor(path):
    with zipfile.ZipFile(path) as archive:
        tensor = archive.read(max(archive.infolist(), key=lambda i: i.file_size * ("/data/" in i.filename)))
    path.write_bytes(path.read_bytes().replace(tensor, bytes(len(tensor)), 1))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-300])


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)
