"""`fast` beside the reference's APGD-CE and APGD-T, on ImageNet's 1,000 classes and on a transformer.

The budget is the one at which `curve` leaves half of the correct images standing.
"""

import argparse
import functools
import logging
from pathlib import Path

import timm
import torch
from fast_vs_autoattack import Case, counted, whole
from lightning import Trainer
from pyautoattack import AutoAttack

import ra_blocks
from lightning_modules import SAT
from lightning_modules.data import ImageData, read_digits, read_image_list
from lightning_modules.methods import Optimizer


def resnet(photographs: Path) -> Case:
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).to(memory_format=torch.channels_last)
    model = ra_blocks.Classifier(
        network, mean=network.pretrained_cfg["mean"], std=network.pretrained_cfg["std"]
    )
    split = read_image_list(photographs, size=224, resize=235, interpolation="bicubic").test
    images, labels = whole(split)
    return Case("resnet18.a1_in1k", model, images[:32], labels[:32], {"eps": 0.5 / 255, "norm": "Linf"})


def transformer() -> Case:
    torch.manual_seed(0)
    shape = {"img_size": 8, "patch_size": 2, "in_chans": 1, "num_classes": 10}
    model = timm.models.VisionTransformer(**shape, embed_dim=32, depth=2, num_heads=2, mlp_ratio=2)
    method = SAT(
        model, eps=0.1, steps=3, eps_warmup_epochs="40%", optimizer=Optimizer(name="adamw", lr=0.005)
    )
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    splits = read_digits()
    Trainer(max_epochs=25, accelerator="cpu", limit_val_batches=0, **quiet).fit(
        method, ImageData(splits, batch_size=64)
    )
    images, labels = whole(splits.test)
    return Case("ViT", model, images[:200], labels[:200], {"eps": 0.1, "norm": "Linf"})


def compare(case: Case) -> None:
    model = case.model.eval().requires_grad_(False)
    evaluate = functools.partial(ra_blocks.evaluate, model, case.images, case.labels, batch_size=32)
    curve = evaluate(suite="curve", checks="none", **case.threat)
    eps = float(f"{curve.distances[curve.clean].median():.2g}")
    result, passes = counted(model, lambda: evaluate(eps=eps))
    print(f"{case.name} at {eps:g}: {int(result.clean.sum())} of {result.samples} are correct.")
    print(f"fast leaves {int(result.robust.sum())} in {passes:,} passes, {result.metrics}.", flush=True)
    attack = AutoAttack(model, eps=eps, seed=0)
    attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    found, theirs = counted(
        model, lambda: attack.run_standard_evaluation(case.images, case.labels, batch_size=250)[0]
    )
    print(
        f"APGD leaves {case.standing(found):.0f} in {theirs:,} passes, {theirs / passes:.0f} times as many."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photographs", type=Path, help="ImageNet files with a labels.csv. Without, the ViT."
    )
    options = parser.parse_args()
    for name in ("lightning.pytorch.utilities.rank_zero", "auto-attack"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ra_blocks.keep_freed_memory()
    compare(resnet(options.photographs) if options.photographs else transformer())
