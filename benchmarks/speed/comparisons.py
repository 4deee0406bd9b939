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

from benchmarks.speed import accuracy, attacks, ours, peers, plain
from benchmarks.speed.race import Side, race, ratio
from lightning_modules.data import Split, read_digits, read_folder
from lightning_modules.runtime.processes import Placement
from ra_blocks import Result, evaluate, load_model
from ra_blocks.core.seeds import stratified_sample

METHODS = ("sat", "trades", "fast_at")
SMALL, LARGE = accuracy.NETWORK, "ra_wrn28_10"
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
    """`found` has the results so far, by name."""

    def __init__(self, options: argparse.Namespace, folder: Path, found: dict[str, Any]) -> None:
        self.options, self.folder, self.found, self.device = options, folder, found, options.device
        self.on_gpu = self.device == "cuda"
        self.has_bf16 = Placement(self.device, 1, 1, None).has_bf16

    def named(self) -> dict[str, Callable[[], dict[str, Any]]]:
        """The targets come first, so that a time limit cuts the rest."""
        data, networks = self.options.data, (LARGE, SMALL) if self.on_gpu else (SMALL,)
        to_accuracy = {
            **{
                f"updates/{side}": partial(accuracy.find, side, data, self.device)
                for side in accuracy.sides()
            },
            "accuracy": self.time_to_accuracy,
        }
        return {
            **{f"train/{n}/{m}": partial(self.training, n, m) for n in networks for m in METHODS},
            **({"evaluate/real/fast": partial(self.evaluation, "real", "fast")} if self.on_gpu else {}),
            "loader": self.loading,
            **{
                f"evaluate/{data}/{suite}": partial(self.evaluation, data, suite)
                for data in (("digits", "cifar") if self.options.checkpoint else ("digits",))
                for suite in ("fast", "aa-compact")
            },
            **({"recipe": self.recipe} if self.on_gpu and self.options.data else {}),
            **({"bf16": self.mixed_precision} if self.has_bf16 else {}),
            "compile": self.compiling,
            "parity": self.parity,
            "scaling": self.scaling,
            "start": self.start,
            **(to_accuracy if data else {}),
        }

    def _ra_train(self, name: str, *settings: str) -> Result:
        place = [f"trainer.accelerator={self.device}", f"output_dir={self.folder / name}"]
        subprocess.run(
            [sys.executable, "-m", "lightning_modules", "train", *settings, *place],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return Result.load(self.folder / name / "result.json")

    def _work(self, network: str, method: str) -> dict[str, Any]:
        """What each side does in a turn."""
        if self.options.rehearse:
            return {"network": SMALL, "method": method, "batch_size": 8, "steps": 1}
        steps = (3 if network == LARGE else 10) if self.on_gpu else 1
        return {
            "network": network,
            "method": method,
            "batch_size": 128,
            "steps": steps * (4 if method == "fast_at" else 1),
        }

    def _race(self, sides: dict[str, Side], rounds: int = 7) -> dict[str, Any]:
        """The times, and each other side's ratio to ours."""
        timed = race(
            sides, self.device, 1 if self.options.rehearse else min(rounds, 3) if self.on_gpu else rounds
        )
        return {
            "sides": timed,
            "ratios": {name: ratio(timed, name, "ours") for name in sides if name != "ours"},
        }

    def training(self, network: str, method: str) -> dict[str, Any]:
        """On a GPU, ours is in bfloat16, and so is one more loop around torchattacks."""
        work = self._work(network, method)
        recipes = {name: peers.Recipe(name, method, work["batch_size"]) for name in peers.installed(method)}
        if self.on_gpu:
            recipes["tuned torchattacks"] = peers.Recipe(
                "torchattacks", method, work["batch_size"], tuned=True
            )
        sides: dict[str, Side] = {
            name: partial(peers.train_in_turns, recipe=recipe, network=work["network"], steps=work["steps"])
            for name, recipe in recipes.items()
        }
        sides["ours"] = partial(ours.train, **work, more=["trainer.precision=bf16-mixed"] * self.on_gpu)
        if network == SMALL:
            sides["bare"] = partial(ours.bare_passes, **work, mixed=self.on_gpu)
        return work | self._race(sides)

    def time_to_accuracy(self) -> dict[str, Any]:
        """Each side's step with its chosen recipe, times the updates that it needs."""
        found = {side: self.found[f"updates/{side}"] for side in accuracy.sides()}
        work: dict[str, Any] = {"network": SMALL, "steps": 16}
        sides: dict[str, Side] = {
            side: partial(peers.train_in_turns, recipe=peers.Recipe(**each["recipe"]), **work)
            for side, each in found.items()
            if each["updates"]
        }
        sides["ours"] = partial(
            ours.train, **work, method="sprint", batch_size=accuracy.BATCH_SIZE, more=accuracy.SPRINT
        )
        timed = self._race(sides)["sides"]
        for side, each in timed.items():
            each["seconds"] = [round(s / work["steps"] * found[side]["updates"], 1) for s in each["seconds"]]
        return {
            "sides": {side: each | timed.get(side, {}) for side, each in found.items()},
            "ratios": {side: ratio(timed, side, "ours") for side in timed if side != "ours"},
        }

    def _against_ourselves(self, plain: str, faster: str) -> dict[str, Any]:
        work = self._work(SMALL, "sat")
        sides: dict[str, Side] = {
            name: partial(ours.train, **work, more=[setting])
            for name, setting in (("plain", plain), ("ours", faster))
        }
        return work | self._race(sides)

    def mixed_precision(self) -> dict[str, Any]:
        return self._against_ourselves("trainer.precision=32-true", "trainer.precision=bf16-mixed")

    def compiling(self) -> dict[str, Any]:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder / "inductor")  # It starts cold.
        return self._against_ourselves(
            "speed.compile=false", f"speed.compile={'cuda_graphs' if self.on_gpu else 'true'}"
        )

    def loading(self) -> dict[str, Any]:
        """Against the faster of a loader without workers and one with a worker for each core."""
        images = 128 if self.options.rehearse else 50_000 if self.on_gpu else 12_800
        counts = (0, os.cpu_count() or 1)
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
            shorter = ["model=ra_wrn_micro", "trainer.max_steps=2"] * self.options.rehearse
            self._ra_train((model := self.folder / data).name, *_REAL_SIZE, *shorter)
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
                *["trainer.max_steps=2", "eval.samples=4"] * self.options.rehearse,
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
                ours.train, network="ra_wrn_tiny", method="sat", batch_size=32, steps=images // 32, more=more
            )

        found = {}
        for name, side in (
            ("train", epoch),
            ("evaluate", lambda i, s: partial(attacks.unbroken_pgd, images=i, steps=s)),
        ):
            few = 32 if self.options.rehearse else 256
            timed = race(
                {"base": side(few, 2), "images": side(10 * few, 2), "steps": side(few, 20)}, self.device, 2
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
