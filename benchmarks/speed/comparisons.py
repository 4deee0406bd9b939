"""Every comparison, by name. Each returns plain data for the JSON file."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed import attacks, ours, plain
from benchmarks.speed.race import race, ratio
from lightning_modules.data import Split, read_digits, read_folder
from lightning_modules.runtime.processes import Placement
from ra_blocks import Result, evaluate, load_model
from ra_blocks.core.seeds import stratified_sample

METHODS = ("sat", "trades", "fast_at")
NETWORKS = ("ra_wrn_tiny", "ra_wrn_small", "ra_wrn28_10")
_DIGITS = [
    "method=sat",
    "method.steps=3",
    "eps=0.15",
    "trainer.max_epochs=8",
    "model.widths=[16,32]",
    "model.depths=[1,1]",
]
_REAL_SIZE = ["model=preact_resnet18", "data.size=32", *_DIGITS[:4], "eval.samples=10"]
# Wide enough, at this batch size, for channels-last to be taken.
_PARITY = ["model.depths=[1,1,1]", "model.widths=[64,32,64]", "model.stem_width=32", "data.batch_size=128"]
_PARITY += ["method=sat", "method.steps=2", "eps=0.1", "trainer.max_epochs=6", "validation.steps=2"]


class Comparisons:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.device = options, folder, options.device
        self.on_gpu = self.device == "cuda"
        self.has_bf16 = Placement(self.device, 1, 1, None).has_bf16

    def named(self) -> dict[str, Callable[[], dict[str, Any]]]:
        """The targets come first, so that a time limit cuts the rest."""
        small, middle, large = (
            {f"train/{n}/{m}": partial(self.training, n, m) for m in METHODS} for n in NETWORKS
        )
        return {
            **large,
            **({"evaluate/real/fast": partial(self.evaluation, "real", "fast")} if self.on_gpu else {}),
            **small,
            "loader": self.loading,
            **{
                f"evaluate/{data}/{suite}": partial(self.evaluation, data, suite)
                for data in (("digits", "cifar") if self.options.checkpoint else ("digits",))
                for suite in ("fast", "aa-compact")
            },
            **({"recipe": self.recipe} if self.on_gpu and self.options.data else {}),
            **({"bf16": self.mixed_precision} if self.has_bf16 else {}),
            "parity": self.parity,
            "scaling": self.scaling,
            "start": self.start,
            **middle,
            **{f"compile/{m}": partial(self.training, NETWORKS[1], m, compiled=True) for m in METHODS},
        }

    def _ra_train(self, name: str, *settings: str) -> Result:
        place = [f"trainer.accelerator={self.device}", f"output_dir={self.folder / name}"]
        subprocess.run(
            [sys.executable, "-m", "lightning_modules", "train", *settings, *place],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return Result.load(self.folder / name / "result.json")

    def training(self, network: str, method: str, compiled: bool = False) -> dict[str, Any]:
        if self.on_gpu:
            batch_size, steps, rounds = 128, 3 if network == NETWORKS[2] else 10, 3
        else:
            batch_size, rounds = {NETWORKS[0]: (128, 9), NETWORKS[1]: (64, 5), NETWORKS[2]: (8, 2)}[network]
            steps = 4 if method == "fast_at" and network != NETWORKS[2] else 1
        work = {"network": network, "method": method, "batch_size": batch_size, "steps": steps}
        more = ["trainer.precision=bf16-mixed"] if self.on_gpu else []
        if compiled:
            more.append(f"speed.compile={'cuda_graphs' if self.on_gpu else 'true'}")
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder / f"inductor-{method}")  # It starts cold.
        sides = {"plain": partial(plain.train, **work), "ours": partial(ours.train, **work, more=more)}
        if self.on_gpu:
            sides["tuned"] = partial(plain.train, **work, tuned=True)
        if network == NETWORKS[0]:
            sides["bare"] = partial(ours.bare_passes, **work, mixed=self.on_gpu)
        timed = race(sides, self.device, rounds)
        ratios = {name: ratio(timed, name, "ours") for name in sides if name != "ours"}
        return work | {"overrides": more, "sides": timed, "ratios": ratios}

    def mixed_precision(self) -> dict[str, Any]:
        work = {"network": NETWORKS[1], "method": "sat", "batch_size": 64, "steps": 10 if self.on_gpu else 1}
        precisions = {"plain": "32-true", "ours": "bf16-mixed"}
        sides = {
            n: partial(ours.train, **work, more=[f"trainer.precision={p}"]) for n, p in precisions.items()
        }
        timed = race(sides, self.device, 5)
        return work | {"sides": timed, "ratios": {"plain": ratio(timed, "plain", "ours")}}

    def loading(self) -> dict[str, Any]:
        """Against the faster of a loader without workers and one with a worker for each core."""
        images, counts = 50_000 if self.on_gpu else 12_800, (0, torch.get_num_threads())
        sides = {f"{n} workers": partial(plain.load, images=images, workers=n) for n in counts[self.on_gpu :]}
        timed = race(sides | {"ours": partial(ours.load, images=images)}, self.device, 5)
        best = min(sides, key=lambda name: statistics.median(timed[name]["seconds"]))
        return {
            "images": images,
            "against": best,
            "sides": timed,
            "ratios": {"plain": ratio(timed, best, "ours")},
        }

    def _save_task(self, name: str, model: str | Path, split: Split, eps: float) -> Path:
        rows = stratified_sample(split.labels, self.options.samples, 0)
        task = {"model": str(model), "images": split[rows], "labels": split.labels[rows], "eps": eps}
        torch.save(task, self.folder / f"{name}.pt")
        return self.folder / f"{name}.pt"

    def evaluation(self, data: str, suite: str) -> dict[str, Any]:
        if data == "cifar":
            model = self.options.checkpoint
            task = self._save_task(data, model, read_folder(self.options.data).test, 8 / 255)
        elif data == "real":
            self._ra_train((model := self.folder / data).name, *_REAL_SIZE)
            task = self._save_task(data, model, read_digits(size=32).test, 0.15)
        else:
            model = self.folder / "digits"
            self._ra_train(model.name, *_DIGITS, "seed=0")  # The second suite finds it finished.
            task = self._save_task(data, model, read_digits().test, 0.15)
        sides = {
            "plain": partial(attacks.reference, task=task, compact=suite == "aa-compact"),
            "ours": partial(attacks.ours, task=task, suite=suite),
        }
        timed = race(sides, self.device, 1 if data == "real" else 2)
        return {
            "parameters": sum(p.numel() for p in load_model(model).parameters()),
            "images": self.options.samples,
            "sides": timed,
            "ratios": {"plain": ratio(timed, "plain", "ours")},
        }

    def parity(self) -> dict[str, Any]:
        """Digits standing under `fast` by training path, for three seeds, and by evaluation path."""
        paths = {
            "plain": ["speed.channels_last=false"],
            "default": [],
            "compiled": ["speed.compile=true"],
        } | ({"bf16": ["trainer.precision=bf16-mixed"]} if self.has_bf16 else {})
        found = {}
        for name, path in paths.items():
            sweep = [
                "-m",
                *_PARITY,
                *path,
                "seed=0,1,2",
                f"trainer.accelerator={self.device}",
                f"output_dir={self.folder / name}",
            ]
            subprocess.run(
                [sys.executable, "-m", "lightning_modules", "train", *sweep],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            found[name] = [
                Result.load(p).robust_accuracy for p in sorted((self.folder / name).glob("*/result.json"))
            ]
        model, test = load_model(self.folder / "plain" / "seed=0").to(self.device), read_digits().test
        standing = {
            name: int(evaluate(model, test, test.labels, eps=0.1, compile=name == "compiled").robust.sum())
            for name in ("default", "compiled")
        }
        return {"overrides": _PARITY, "robust_accuracy": found, "standing": standing}

    def scaling(self) -> dict[str, Any]:
        """A turn of training is one epoch, with its validation and checkpoints."""

        def epoch(images: int, steps: int) -> Any:
            more = [
                f"+data.count={images}",
                f"method.steps={steps}",
                "model.depths=[1,1]",
                "model.widths=[8,16]",
            ]
            return partial(
                ours.train, network=NETWORKS[0], method="sat", batch_size=32, steps=images // 32, more=more
            )

        found = {}
        for name, side in (
            ("train", epoch),
            ("evaluate", lambda i, s: partial(attacks.unbroken_pgd, images=i, steps=s)),
        ):
            timed = race(
                {"base": side(256, 2), "images": side(2560, 2), "steps": side(256, 20)}, self.device, 2
            )
            found[name] = {
                "sides": timed,
                "ratios": {more: ratio(timed, more, "base") for more in ("images", "steps")},
            }
        return found

    def start(self) -> dict[str, Any]:
        added = "import time, timm; t = time.perf_counter(); import ra_blocks; print(time.perf_counter() - t)"
        imports, helps = [], []
        for _ in range(3):
            imports.append(float(subprocess.check_output([sys.executable, "-c", added])))
            started = time.perf_counter()
            subprocess.check_output([sys.executable, "-m", "lightning_modules", "--help"])
            helps.append(time.perf_counter() - started)
        return {"help_seconds": sorted(helps), "import_seconds": sorted(imports)}

    def recipe(self) -> dict[str, Any]:
        settings = [
            "experiment=cifar10_fast_at",
            "data=folder",
            f"data.root={self.options.data}",
            "model=preact_resnet18",
        ]
        result = self._ra_train("recipe", *settings, "trainer.precision=bf16-mixed", "eval.suite=fast")
        return {
            "clean_accuracy": result.clean_accuracy,
            "fast_accuracy": result.robust_accuracy,
            "pgd20_accuracy": result.metrics["pgd-20"]["robust_accuracy"],
            "seconds": result.context["training"]["seconds"],
        }
