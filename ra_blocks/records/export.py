"""A trained network as a folder that timm and the Hugging Face hub can load."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, cast

import timm
from safetensors import SafetensorError
from timm.models import save_for_hf
from torch import nn

from ra_blocks.attacks.threat import format_eps
from ra_blocks.errors import FileError, InputError, file_errors
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.registry import suite_of
from ra_blocks.evaluation.result import Result
from ra_blocks.io.files import PathLike
from ra_blocks.io.text import escape_markdown
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.models.descriptions import describe
from ra_blocks.models.loading import HEADER, header, read_saved_model
from ra_blocks.models.network import RaNet
from ra_blocks.models.parts import BLOCKS, STEMS
from ra_blocks.models.registry import GENERIC
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.records.folders import RunFolder


def _results_for(model: nn.Module, weights: Path) -> list[Result]:
    """The run's results that were measured on exactly these weights."""
    run = RunFolder.of_checkpoint(weights)
    paths = [*run.path.glob(RunFolder.result), *sorted(run.evaluations.glob("*.json"))] if run else []
    digest = weights_hash(model)
    return [
        result
        for result in map(Result.load, paths)
        # Another activation or padding makes another network of the same weights.
        if result.protocol["weights_sha256"] == digest
        and describe(model).items() <= result.context.get("model", {}).items()
    ]


def _registered_parts(spec: NetworkSpec) -> list[str]:
    built_in: dict[str, tuple[str, ...]] = {"block": BLOCKS.built_in, "stem": STEMS.built_in}
    built_in |= dict.fromkeys(("activation", "stem_activation", "se_activation"), ACTIVATIONS.built_in)
    return [
        f"{field} {name}" for field, names in built_in.items() if (name := getattr(spec, field)) not in names
    ]


def _model_card(model: RaNet | TimmClassifier, results: list[Result], assumed: dict[str, Any]) -> str:
    from jinja2 import Environment, PackageLoader

    templates = Environment(
        loader=PackageLoader("ra_blocks.records", "."), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters |= {
        "text": escape_markdown,
        "eps": format_eps,
        "suite": suite_of,
        "percent": "{:.2%}".format,
    }
    return templates.get_template("model_card.md.jinja").render(
        is_ours=isinstance(model, RaNet),
        description=model.spec.to_dict() if isinstance(model, RaNet) else model.description,
        parameters=f"{sum(p.numel() for p in model.parameters()):,}",
        foreign=_registered_parts(model.spec) if isinstance(model, RaNet) else [],
        results=results,
        assumed=assumed,
    )


def _for_timm(model: RaNet | TimmClassifier) -> tuple[nn.Module, dict[str, Any]]:
    if isinstance(model, RaNet):
        args = {"spec": model.spec.to_dict(), "global_pool": model.head.global_pool.pool_type}
        network = timm.create_model(GENERIC, device="meta", **args)
        network.load_state_dict(model.state_dict(), assign=True)
        return network, {"model_args": args}
    data = {key: model.description[key] for key in ("mean", "std")}
    return model.network, {"data_config": data | {"input_size": (model.in_chans, *model.input_size)}}


def export_model(path: PathLike, output_dir: PathLike, **overrides: Any) -> list[Result]:
    """Write a saved network as a folder that timm, `load_model` and the Hugging Face hub can read.

    The folder holds `config.json`, `model.safetensors` and a model card, `README.md`. After
    `import ra_blocks`, `timm.create_model("local-dir:FOLDER", pretrained=True)` loads it. A
    `TimmClassifier` is exported as timm's own architecture, so timm returns it without its normalisation.

    Args:
        path: A run folder, a checkpoint, an export or a published weights file, as for `load_model`.
        output_dir: The folder to write, which must be new or empty. It appears whole or not at all.
        **overrides: Spec fields to replace, as for `load_model`.

    Returns:
        The results in the model card: those of the run that were measured on exactly this network and
        these weights. The list is empty if `path` is not part of a run.

    Raises:
        InputError: If the network cannot be loaded, or the folder is in use or cannot be written.

    Examples:
        Usually `path` is a run folder. Here it is a very small network in the layout of NARes's files.

        >>> import os
        >>> import torch
        >>> from torch import nn
        >>> from ra_blocks import export_model, load_model
        >>> layers = {"stem_conv": nn.Conv2d(3, 4, 3, bias=False), "norm1": nn.BatchNorm2d(4)}
        >>> for i in (1, 2):
        ...     layers[f"blocks.0.layer.0.bn{i}"] = nn.BatchNorm2d(4)
        ...     layers[f"blocks.0.layer.0.conv{i}"] = nn.Conv2d(4, 4, 3, bias=False)
        >>> layers["fc"] = nn.Linear(4, 10)
        >>> weights = {f"{n}.{k}": t for n, layer in layers.items() for k, t in layer.state_dict().items()}
        >>> torch.save(weights, "published.pt")
        >>> export_model("published.pt", "exported")
        []
        >>> sorted(os.listdir("exported"))
        ['README.md', 'config.json', 'model.safetensors']
        >>> load_model("exported").spec.widths
        (4,)
    """
    saved, folder = read_saved_model(path), Path(output_dir).expanduser()
    with file_errors():
        is_taken = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if is_taken:
        raise InputError(f"{folder} exists already. Choose another folder, or remove it.")
    model = cast(RaNet | TimmClassifier, saved.build(**overrides))
    results = _results_for(model, saved.path)
    network, options = _for_timm(model)
    config = {HEADER: saved.header | header(model, loader=None), "label_names": saved.header.get("classes")}

    with file_errors():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
        try:
            save_for_hf(
                network, str(staging / "export"), model_config=config, safe_serialization=True, **options
            )
            assumed = {field: value for field, value in saved.assumed.items() if field not in overrides}
            (staging / "export" / "README.md").write_text(
                _model_card(model, results, assumed), encoding="utf-8"
            )
            (staging / "export").replace(folder)
        except SafetensorError as error:  # It reports a full disk as this, not as an `OSError`.
            raise FileError(
                f"Cannot write the weights to {folder} ({error}). Free some space, or choose another folder."
            ) from None
        finally:
            shutil.rmtree(staging)
    return results
