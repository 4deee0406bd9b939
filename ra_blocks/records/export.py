"""A trained network as a folder that timm and the Hugging Face hub can load."""

import copy
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from timm.models import get_model_args
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn

from ra_blocks.attacks.classifier import Classifier
from ra_blocks.attacks.guard import kept_random_state
from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import check_int, check_mapping, check_size
from ra_blocks.core.errors import FileError, InputError, file_errors
from ra_blocks.core.files import PathLike
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.text import escape_markdown, read_yaml, write_json
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Result
from ra_blocks.evaluation.suites import suite_of
from ra_blocks.evaluation.wrappers import scored_network
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.layers.normalization import NORM_LAYERS
from ra_blocks.models.descriptions import builder, statistics_behind, uncompiled
from ra_blocks.models.loading import EXPORTED_WEIGHTS, HEADER, SavedModel, header, read_saved_model
from ra_blocks.models.spec import BLOCKS, STEMS
from ra_blocks.models.timm_registry import GENERIC, RETROFITTED
from ra_blocks.models.weights import uncompiled_name
from ra_blocks.records.result_files import may_be_result


def _results_of_run(saved: SavedModel, described: Mapping[str, Any], model: nn.Module | None) -> list[Result]:
    """The run's results that were measured on exactly this network and these weights."""
    run = RunFolder.of_checkpoint(saved.path)
    if run is None:
        return []
    evaluations = filter(may_be_result, sorted(run.evaluations.glob("*.json")))
    results = [Result.load(path) for path in (*run.path.glob(RunFolder.result), *evaluations)]
    if model is not None:
        digest, code = weights_hash(model), None
    elif run.result.is_file() and saved.path.name == Path(RunFolder.best).name:
        # A custom network cannot be built and hashed, but the run's own result is that of this file.
        digest, code = results[0].protocol["weights_sha256"], results[0].context["model"].get("file_sha256")
    else:
        return []
    # Another activation or padding makes another network of the same weights.
    wanted = {**described, **({"file_sha256": code} if code else {})}
    return [
        result
        for result in results
        if result.protocol["weights_sha256"] == digest
        and wanted.items() <= result.context.get("model", {}).items()
    ]


def _header_of(saved: SavedModel) -> dict[str, Any]:
    """Where an older checkpoint does not say how its images were prepared, its run's config does."""
    run = None if PREPROCESSING in saved.header else RunFolder.of_checkpoint(saved.path)
    if run is None:
        return saved.header
    config = check_mapping(str(run.config), read_yaml(run.config, is_typed=False))
    return saved.header | preprocessing_of(check_mapping(f"data in {run.config}", config.get("data", {})))


def _in_memory(module: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """The network within `module`, and its header."""
    if type(module) is Classifier and module.output is None:
        statistics = module.statistics
        module = module.network
    else:
        module, statistics = scored_network(module)
    described = header(
        module, loader=statistics and {"mean": list(statistics.mean), "std": list(statistics.std)}
    )
    # A network that normalises inside takes the loader's statistics over, so that timm gives it pixels too.
    if inside := statistics_behind(described["model"], statistics):
        description = described["model"]
        description.get("spec", description).update(inside)
        described["loader"] = None
    return uncompiled(module), described


def _timm_config(described: Mapping[str, Any]) -> Callable[[Path], None]:
    """A function that writes config.json in a form from which timm can build the network too."""
    description = described["model"]
    data = timm_transform(described)
    if description["kind"] == "spec":
        args = {"spec": description["spec"], "global_pool": description["global_pool"]}
        network: Any = timm.create_model(GENERIC, device="meta", **args)
    else:
        network = builder({key: value for key, value in description.items() if key != "retrofit"})()
        network, args = getattr(network, "network", network), {}
        data["input_size"] = (description["args"]["in_chans"], *description["input_size"])
        # A network that we trained without a loader's statistics took pixels as they are.
        pixels = {"mean": [0.0], "std": [1.0]} if "epoch" in described else {}
        stated = description if description["kind"] == "timm" else described.get("loader") or pixels
        data |= {key: stated[key] for key in ("mean", "std") if key in stated}
    config = {HEADER: dict(described), "label_names": described.get("classes")}
    if edits := description.get("retrofit"):
        base_args = get_model_args(network, args)
        config["architecture"], args = RETROFITTED, {}
        network._model_args = {
            "base": network.pretrained_cfg["architecture"],
            "base_args": base_args,
            "edits": edits,
        }
    return lambda path: save_config_for_hf(network, str(path), copy.deepcopy(config), args, data)


def _write(folder: Path, described: Mapping[str, Any], weights: Mapping[str, Tensor], card: str) -> None:
    description = described["model"]
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise InputError(f"An export can hold only tensors, and the state dict's {others[0]} is not one.")
    prefix = "network." if description["kind"] == "timm" else ""
    # Copies, since the format refuses tensors that share their memory.
    tensors = {
        uncompiled_name(name).removeprefix(prefix): tensor.detach().cpu().contiguous().clone()
        for name, tensor in weights.items()
    }
    with kept_random_state(torch.device("cpu")):
        write_config = None if _needs_code(description) else _timm_config(described)
    with file_errors():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
        try:
            (export := staging / "export").mkdir()
            save_file(tensors, export / EXPORTED_WEIGHTS)
            if write_config is None:
                write_json(
                    export / "config.json", {HEADER: described, "label_names": described.get("classes")}
                )
            else:
                write_config(export / "config.json")
            (export / "README.md").write_text(card, encoding="utf-8")
            # safetensors writes a file that only its owner can read.
            shutil.copymode(export / "README.md", export / EXPORTED_WEIGHTS)
            export.replace(folder)
        except SafetensorError as error:  # It reports a full disk as this, not as an `OSError`.
            raise FileError(
                f"Cannot write the weights to {folder} ({error}). Free some space, or choose another folder."
            ) from None
        finally:
            shutil.rmtree(staging)


def _needs_code(description: Mapping[str, Any]) -> bool:
    return description["kind"] == "custom" or "subclass" in description


def export_model(
    path: PathLike | nn.Module, output_dir: PathLike, *, results: Sequence[Result] = (), **overrides: Any
) -> list[Result]:
    """Write a network as a folder that timm, `load_model` and the Hugging Face hub can read.

    The folder holds `config.json`, `model.safetensors` and a model card, `README.md`. After
    `import ra_blocks`, `timm.create_model("local-dir:FOLDER", pretrained=True)` loads it. A
    `TimmClassifier` is exported as timm's own architecture, so timm returns it without its normalisation.
    The config of a run's export has that run's size, crop and interpolation, for timm's transform.
    A network whose code is your own is loaded with `load_model(folder, into=network)` instead.

    Args:
        path: A run folder, a checkpoint, an export or a published weights file, as for `load_model`. It can
            also be a network in memory, or a training method that holds one.
        output_dir: The folder to write, which must be new or empty. It appears whole or not at all.
        results: Further results for the model card, which must have been measured on these weights.
        **overrides: For a file, spec fields to replace, as for `load_model`.

    Returns:
        The results in the model card: those of the run that were measured on exactly this network and
        these weights, and then `results`.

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
    saved = None if isinstance(path, nn.Module) else read_saved_model(path)
    folder = Path(output_dir).expanduser()
    with file_errors():
        is_taken = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if is_taken:
        raise InputError(f"{folder} exists already. Choose another folder, or remove it.")
    model: nn.Module | None = None
    if saved is not None and not _needs_code(saved.header["model"]):
        model, rebuilt = _in_memory(saved.build(**overrides))
        described = _header_of(saved) | rebuilt
    elif overrides:
        raise InputError(f"{', '.join(overrides)} can only change a network that is built from a file.")
    elif saved is not None:
        described = _header_of(saved)
    else:
        model, described = _in_memory(cast(nn.Module, path))

    if results and model is None:
        raise InputError(
            "The file's network is built by your own code, so its results cannot be checked against its "
            "weights. Load it with load_model(path, into=network), and export that network."
        )
    digest = None if model is None else weights_hash(model)
    if foreign := [result for result in results if result.protocol["weights_sha256"] != digest]:
        raise InputError(f"{foreign[0]!r} was not measured on the weights that are being exported.")
    listed = [*(_results_of_run(saved, described["model"], model) if saved else ()), *results]
    weights = model.state_dict() if model is not None else cast(SavedModel, saved).weights
    size = "" if model is None else f" with {sum(p.numel() for p in model.parameters()):,} parameters"
    assumed = {field: v for field, v in (saved.assumed if saved else {}).items() if field not in overrides}
    _write(folder, described, weights, model_card(described, size, listed, assumed))
    return listed


PREPROCESSING = "preprocessing"
"""Its key in the header of a checkpoint or an export."""

logger = logging.getLogger("ra_blocks")


def preprocessing_of(data: Mapping[str, Any]) -> dict[str, Any]:
    """The header's entry for a config's `data`. There is none for a reader of the user's own."""
    if not str(data.get("_target_")).startswith("lightning_modules.data."):
        return {}
    interpolation = data.get("interpolation", "bilinear")
    return {PREPROCESSING: {"resize": data.get("resize"), "interpolation": interpolation}}


def timm_transform(header: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of timm's data config that prepare an image as the run did, with a warning where none do."""
    if PREPROCESSING not in header or "image_shape" not in header:
        return {}
    stated, size = check_mapping(PREPROCESSING, header[PREPROCESSING]), header["image_shape"][1:]
    resize, mode = stated.get("resize"), "center"
    if isinstance(resize, Sequence):
        resized, mode = list(check_size("resize", resize)), "squash"
    else:  # timm enlarges both sides alike, where we set the short one.
        resized = [check_int("resize", resize)] * 2 if resize else size
    share = min(size) / min(resized)
    if math.floor(min(size) / share) < min(resized):  # timm rounds down, so 72.99999 would be 72.
        share = math.nextafter(share, 0)
    if resize is False or [math.floor(side / share) for side in size] != resized:
        logger.warning(
            "timm's transform cannot repeat data.resize=%s with a crop of %s×%s px, so config.json only "
            "comes near it. Resize and crop the images yourself.",
            str(resize).lower(),
            *size,
        )
    return {"interpolation": stated.get("interpolation"), "crop_pct": share, "crop_mode": mode}


_BUILT_IN = {"block": BLOCKS.built_in, "stem": STEMS.built_in, "norm_layer": NORM_LAYERS.built_in}
_BUILT_IN |= dict.fromkeys(("activation", "stem_activation", "se_activation"), ACTIVATIONS.built_in)


def _registered_parts(description: Mapping[str, Any]) -> list[str]:
    named = [(field, name) for field, name in description.get("spec", {}).items() if field in _BUILT_IN]
    for edit in description.get("retrofit", ()):
        named += [("activation", edit[key]) for key in ("new", "activation") if key in edit]
    return [f"{field} {name}" for field, name in dict.fromkeys(named) if name not in _BUILT_IN[field]]


def model_card(
    header: Mapping[str, Any], size: str, results: Sequence[Result], assumed: Mapping[str, Any]
) -> str:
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
    description = header["model"]
    fields = description.get("spec") or {
        k: v for k, v in description.items() if k not in ("kind", "retrofit")
    }
    return templates.get_template("model_card.md.jinja").render(
        kind="custom" if "subclass" in description else description["kind"],
        name=description.get("subclass") or description.get("class"),
        is_retrofitted=header.get("retrofitted", False),
        loader=header.get("loader"),
        has_transform=PREPROCESSING in header,
        description=fields,
        size=size,
        foreign=_registered_parts(description),
        results=results,
        mark=SUSPECT_MARK,
        note=SUSPECT_NOTE,
        assumed=assumed,
    )
