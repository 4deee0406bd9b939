"""The sprint's time to an accuracy under AutoAttack on CIFAR-10, with a network of real size."""

import argparse
import statistics
import sys
import tempfile
from functools import partial

import torch

import lightning_modules
from benchmarks.speed import peers
from benchmarks.speed.race import race
from ra_blocks.evaluation.provenance import hardware

SPRINT = ["experiment=cifar10_sprint"]
MARGIN = 0.02  # Validation images can be easier than test images, which are attacked only once.
EPOCHS = (1, 2, 4, 8, 16, 32, 64)
# The recipe is tuned for one epoch. Longer runs take after the one that trained ra_wrn_mini.cifar10.
LONGER = ["data.batch_size=256", "data.crop_padding=2", "data.pad_mode=reflect", "method.noise_ratio=1"]
LONGER += ["method.eps_warmup_epochs=2", "optimizer.momentum=0.9", "optimizer.weight_decay=0.05"]


def to_accuracy(options: argparse.Namespace) -> bool:
    """Double the epochs until `fast` reaches the target on validation images, and then run AutoAttack."""
    side = partial(
        peers.train_in_turns, recipe=peers.Recipe("torchattacks", "sat", 128), network=options.model, steps=5
    )
    step = statistics.median(race({"plain": side}, options.device, options.rounds)["plain"]["seconds"]) / 5
    print(f"An epoch of the plain PGD-10 loop: {step * 50_000 / 128:.0f} s")
    with tempfile.TemporaryDirectory() as folder:
        settings = [*SPRINT, f"model={options.model}", f"data.root={options.data}", "eval.split=val"]
        settings += [f"trainer.accelerator={options.device}", "trainer.check_val_every_n_epoch=4"]
        for epochs in EPOCHS:
            run = [f"trainer.max_epochs={epochs}", f"output_dir={folder}/{epochs}", *LONGER * (epochs > 2)]
            result = lightning_modules.train(*settings, *run, *options.overrides)
            seconds = result.context["training"]["training_seconds"]
            print(
                f"{epochs} epoch(s), {seconds:.0f} s: {result.robust_accuracy:.1%} of the validation images"
            )
            if result.robust_accuracy >= options.target + MARGIN:
                scoring = ["split=test", "suite=autoattack", f"samples={options.samples}"]
                (tested,) = lightning_modules.evaluate_saved(f"checkpoint={folder}/{epochs}", *scoring)
                print(f"AutoAttack on {tested.samples} test images: {tested.robust_accuracy:.1%}")
                return tested.robust_accuracy >= options.target
    print(f"{options.model} does not reach {options.target:.0%} within {EPOCHS[-1]} epochs.")
    return False


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sprint", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", required=True, help="CIFAR-10 as {train,test}/<class>/*")
    parser.add_argument("--model", default="preact_resnet18")
    parser.add_argument("--target", type=float, default=0.47, help="the accuracy under AutoAttack to reach")
    parser.add_argument("--samples", type=int, default=1000, help="the test images for AutoAttack")
    parser.add_argument("overrides", nargs="*", help="for each `ra train`")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU here.")
    print(hardware(torch.device(options.device)))
    return int(not to_accuracy(options))


if __name__ == "__main__":
    sys.exit(main())
