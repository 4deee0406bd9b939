"""`ra export format=onnx`, which builds a network and reads a run's images as `ra eval` does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_modules.jobs.compose import load_config
from lightning_modules.jobs.evaluate_inputs import EvalConfig, build_named, load_inputs
from lightning_modules.jobs.overrides import Command, as_typed, quoted
from lightning_modules.jobs.sections import Values
from lightning_modules.runtime.console import say
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder
from ra_blocks.models.loading import read_saved_model
from ra_blocks.records.configs import flatten
from ra_blocks.records.export import export_onnx
from ra_blocks.records.onnx_file import COMPARED_IMAGES, onnx_destination
from ra_blocks.records.reading import read_config


def run_onnx_export(
    checkpoint: str, output_dir: Path, fields: Mapping[str, Any], named: Sequence[str], others: Sequence[str]
) -> None:
    """`named` are the overrides that name a network's code, and `others` are the rest of the command."""
    file, saved = onnx_destination(output_dir), read_saved_model(checkpoint, infer=not named)
    run = RunFolder.of_checkpoint(saved.path)
    trained = read_config(run.config) if run else {}
    model = load_config("eval", named)["model"] if named else {}
    if model and model["kind"] not in ("python", "timm"):
        raise InputError("A checkpoint describes its own network, so leave model= out, or use model=python.")
    own = trained["model"] if trained.get("model", {}).get("kind") == "python" else {}
    if named:  # Other arguments can make another network of the same weights.
        is_built = not own or all(
            (model.get(k) or None) == (own.get(k) or None) for k in ("args", "retrofit")
        )
    else:
        is_built = saved.header["model"]["kind"] != "custom"
    if not is_built:
        raise InputError(
            "This network is built by your own code, and code that a file names is never run. "
            f"Name it as in training: {Command('export', [*others, *_overrides_for(own)])}"
        )
    into, code = None, dict[str, str]()
    if named:
        into, source = build_named(model, saved)
        code = source.source()
    images = _test_images(checkpoint, named, trained) if run else None
    results = export_onnx(saved, file, into=into, images=images, origin="test", code=code, overrides=fields)
    say(f"Wrote {file}, with {len(results)} measured result(s) in its metadata.")
    if run and not results:
        say("None of the run's results is of exactly this code and these weights. `ra eval` measures one.")


def _overrides_for(model: Values) -> list[str]:
    """What names the network of a run with `model=python`."""
    words = ["model=python", f"model.file={model.get('file', 'FILE.py')}"]
    if model.get("function", "build") != "build":
        words.append(f"model.function={model['function']}")
    for key, value in flatten({key: model[key] for key in ("args", "retrofit") if model.get(key)}).items():
        words.append(f"{'+' * key.startswith('args')}model.{key}={as_typed(value)}")
    return words


def _test_images(checkpoint: str, named: Sequence[str], trained: Values) -> Tensor | None:
    """A few of the run's, unless they have moved or only the user's code can read them."""
    overrides = [f"checkpoint={quoted(checkpoint)}", *named, f"samples={COMPARED_IMAGES}"]
    overrides += ["data.download=false"] * bool(trained.get("data", {}).get("download"))
    try:
        images = load_inputs(EvalConfig.of(Command("eval", overrides)), torch.device("cpu")).images
        return images[torch.linspace(0, len(images) - 1, min(len(images), COMPARED_IMAGES)).long()]
    except InputError:
        return None
