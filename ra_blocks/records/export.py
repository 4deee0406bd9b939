"""A trained network as a folder that timm and the Hugging Face hub can load, or as an ONNX file."""

import copy
import logging
import math
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import save_file
from timm.models import get_model_args
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn

from ra_blocks.attacks.classifier import Classifier, expected_by
from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import check_choice, check_int, check_list, check_mapping, check_size
from ra_blocks.core.errors import FileError, InputError, file_errors
from ra_blocks.core.files import PathLike
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.guard import kept_random_state
from ra_blocks.core.migrations import migrate_preprocessing
from ra_blocks.core.text import escape_markdown, write_json
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Result, attack_label, remarks
from ra_blocks.evaluation.wrappers import pixel_module, scored_network
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.layers.normalization import NORM_LAYERS
from ra_blocks.models.descriptions import builder, describe, needs_code, statistics_behind
from ra_blocks.models.loading import (
    EXPORTED_WEIGHTS,
    HEADER,
    SavedModel,
    exported_part,
    header,
    load_into,
    read_saved_model,
)
from ra_blocks.models.parts import BLOCKS, STEMS
from ra_blocks.models.timm_registry import GENERIC, RETROFITTED
from ra_blocks.models.tracing import noted_image_shape
from ra_blocks.models.weights import uncompiled, uncompiled_name
from ra_blocks.records.onnx_file import SUFFIX, onnx_destination, write_onnx
from ra_blocks.records.result_files import may_be_result

PREPROCESSING = "preprocessing"
"""Its key in the header of a checkpoint or an export."""

CUSTOM = "a custom network: build it and call load_model(folder, into=network) of ra_blocks"
"""The architecture of an export that timm cannot build. timm's refusal quotes it."""

logger = logging.getLogger("ra_blocks")

_BUILT_IN = {"block": BLOCKS.built_in, "stem": STEMS.built_in, "norm_layer": NORM_LAYERS.built_in}
_BUILT_IN |= dict.fromkeys(("activation", "stem_activation", "se_activation"), ACTIVATIONS.built_in)


def preprocessing_of(data: Mapping[str, Any]) -> dict[str, Any]:
    """The header's entry for a config's `data`. There is none for a reader of the user's own."""
    if not str(data.get("_target_")).startswith("lightning_modules.data."):
        return {}
    interpolation = data.get("interpolation", "bilinear")
    return {PREPROCESSING: {"resize": data.get("resize"), "interpolation": interpolation}}


def timm_transform(header: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of timm's data config that prepare an image as the run did, with a warning where none do."""
    if "image_shape" not in header:
        return {}
    if PREPROCESSING not in header:  # A loader of the user's own made them.
        return {} if min(header["image_shape"][1:]) > 128 else {"crop_pct": 1.0}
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
            "comes near it. README.md has the exact steps.",
            str(resize).lower(),
            *size,
        )
    return {"interpolation": stated.get("interpolation"), "crop_pct": share, "crop_mode": mode}


def preparing_code(header: Mapping[str, Any]) -> str:
    """Python that makes `pixels` of a PIL `image` exactly as the run did, which timm's transform may not."""
    if PREPROCESSING not in header or "image_shape" not in header:
        return ""
    channels, height, width = (check_int("image_shape", side) for side in header["image_shape"])
    resize, name = (header[PREPROCESSING].get(key) for key in ("resize", "interpolation"))
    method = (
        f"Image.Resampling.{check_choice('interpolation', str(name).upper(), Image.Resampling.__members__)}"
    )
    lines = [f'image = ImageOps.exif_transpose(image).convert("{"L" if channels == 1 else "RGB"}")']
    if resize is None:
        lines.append(f"image = ImageOps.cover(image, ({width}, {height}), {method})")
    elif resize:
        sides = list(check_size("resize", resize)) if isinstance(resize, Sequence) else [int(resize)]
        lines.append(f"image = F.resize(image, {sides}, {method})")
    return "\n".join([*lines, f"pixels = F.to_tensor(F.center_crop(image, [{height}, {width}]))[None]"])


@dataclass(frozen=True)
class _Export:
    """What goes into an export.

    Attributes:
        model: The network, unless it came as a file and only its author's code can build it.
        results: Those of its run.
        assumed: The spec fields that its file does not state.
    """

    header: dict[str, Any]
    weights: Mapping[str, Tensor]
    model: nn.Module | None
    results: Sequence[Result] = ()
    assumed: Collection[str] = ()


def _from_module(module: nn.Module) -> _Export:
    shape = noted_image_shape(module)
    if type(module) is Classifier and module.output is None:
        statistics = module.statistics
        module = module.network
    else:
        module, loader = scored_network(module)
        statistics = expected_by(module, loader)
    described = header(
        module, loader=statistics and {"mean": list(statistics.mean), "std": list(statistics.std)}
    )
    described |= {"image_shape": shape} if shape else {}
    # A network that normalises inside takes the loader's statistics over, so that timm gives it pixels too.
    if inside := statistics_behind(described["model"], statistics):
        description = described["model"]
        description.get("spec", description).update(inside)
        described["loader"] = None
    model = uncompiled(module)
    return _Export(described, model.state_dict(), model)


def _from_file(saved: SavedModel, overrides: Mapping[str, Any]) -> _Export:
    stated = migrate_preprocessing(saved.header, saved.path)
    if needs_code(stated["model"]):
        return _Export(stated, saved.weights, None, _results_of_run(saved, stated["model"], None))
    built = _from_module(saved.build(**overrides))
    results = _results_of_run(saved, built.header["model"], built.model)
    return _Export(
        stated | built.header, built.weights, built.model, results, saved.assumed.keys() - overrides
    )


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


def _at_trained_size(described: dict[str, Any]) -> dict[str, Any]:
    """The header with its images' size in place of the architecture's, unless the layers depend on that."""
    described = copy.deepcopy(described)
    description = described["model"]
    fields = description.get("spec", description)
    is_free = not needs_code(description) and not _registered_parts(description)
    if is_free and "image_shape" in described and ("spec" in description or not _is_fixed(description)):
        fields["input_size"] = list(described["image_shape"][1:])
    return described


def _is_fixed(description: Mapping[str, Any]) -> bool:
    return getattr(timm.get_pretrained_cfg(description["name"]), "fixed_input_size", False)


def _write_timm_config(path: Path, described: Mapping[str, Any]) -> None:
    """Write config.json in a form from which timm can build the network too."""
    description, source = described["model"], described.get("timm", {})
    config = {HEADER: dict(described), "label_names": described.get("classes")}
    if needs_code(description):
        write_json(path, {"architecture": CUSTOM, "pretrained_cfg": {}, **config})
        return
    config["label_descriptions"] = source.get("label_descriptions")
    data = source | timm_transform(described)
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
    if edits := description.get("retrofit"):
        base_args = get_model_args(network, args)
        config["architecture"], args = RETROFITTED, {}
        network._model_args = {
            "base": network.pretrained_cfg["architecture"],
            "base_args": base_args,
            "edits": edits,
        }
    save_config_for_hf(network, str(path), copy.deepcopy(config), args, data)


def _registered_parts(description: Mapping[str, Any]) -> list[str]:
    named = [(field, name) for field, name in description.get("spec", {}).items() if field in _BUILT_IN]
    for edit in description.get("retrofit", ()):
        named += [("activation", edit[key]) for key in ("new", "activation") if key in edit]
    return [f"{field} {name}" for field, name in dict.fromkeys(named) if name not in _BUILT_IN[field]]


def _model_card(export: _Export, results: Sequence[Result]) -> str:
    from jinja2 import Environment, PackageLoader

    templates = Environment(
        loader=PackageLoader("ra_blocks.records", "."), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters |= {
        "text": escape_markdown,
        "eps": format_eps,
        "attack_label": attack_label,
        "remarks": remarks,
        "percent": "{:.2%}".format,
    }
    described, description = export.header, export.header["model"]
    parameters = None if export.model is None else sum(p.numel() for p in export.model.parameters())
    fields = description.get("spec") or {
        k: v for k, v in description.items() if k not in ("kind", "retrofit")
    }
    return templates.get_template("model_card.md.jinja").render(
        kind="custom" if needs_code(description) else description["kind"],
        name=description.get("subclass") or description.get("class"),
        is_retrofitted=described.get("retrofitted", False),
        loader=described.get("loader"),
        preparing=preparing_code(described),
        description=fields,
        size="" if parameters is None else f" with {parameters:,} parameters",
        foreign=_registered_parts(description),
        results=results,
        mark=SUSPECT_MARK,
        note=SUSPECT_NOTE,
        assumed=export.assumed,
    )


def _write(folder: Path, export: _Export, card: str) -> None:
    """Write the folder beside its place, and move it there once it is whole."""
    described, description = export.header, export.header["model"]
    if others := [name for name, value in export.weights.items() if not isinstance(value, Tensor)]:
        raise InputError(f"An export can hold only tensors, and the state dict's {others[0]} is not one.")
    prefix = exported_part(description)
    # Copies, since the format refuses tensors that share their memory.
    tensors = {
        uncompiled_name(name).removeprefix(prefix): tensor.detach().cpu().contiguous().clone()
        for name, tensor in export.weights.items()
    }
    with file_errors(), kept_random_state(torch.device("cpu")):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as staging:
            (draft := Path(staging, "export")).mkdir()
            try:
                save_file(tensors, draft / EXPORTED_WEIGHTS)
            except SafetensorError as error:  # It reports a full disk as this, not as an `OSError`.
                raise FileError(
                    f"Cannot write the weights to {folder} ({error}). "
                    "Free some space, or choose another folder."
                ) from None
            _write_timm_config(draft / "config.json", described)
            (draft / "README.md").write_text(card, encoding="utf-8")
            # safetensors writes a file that only its owner can read.
            shutil.copymode(draft / "README.md", draft / EXPORTED_WEIGHTS)
            draft.replace(folder)


def _check_measured_on(model: nn.Module, results: Sequence[Result]) -> None:
    digest = weights_hash(model)
    if foreign := [result for result in results if result.protocol["weights_sha256"] != digest]:
        raise InputError(f"{foreign[0]!r} was not measured on the weights that are being exported.")


def is_onnx(format: str | None, output_dir: PathLike) -> bool:
    if format is None:
        return Path(output_dir).suffix == SUFFIX
    return check_choice("format", format, ("timm", "onnx")) == "onnx"


def export_onnx(
    source: SavedModel | nn.Module,
    file: Path,
    *,
    into: nn.Module | None,
    images: Tensor | None,
    overrides: Mapping[str, Any],
    classes: Sequence[str] | None = None,
    results: Sequence[Result] = (),
    origin: str = "given",
    code: Mapping[str, str] | None = None,
) -> list[Result]:
    """`export_model` for ONNX. `origin` names the `images`, and `code` has the checksum of `into`'s file."""
    if overrides and (isinstance(source, nn.Module) or into is not None):
        raise InputError(f"{', '.join(overrides)} can only change a network that is built from a file.")
    if into is not None and (isinstance(source, nn.Module) or not isinstance(into, nn.Module)):
        raise InputError("into= takes a built torch.nn.Module, for the weights of a run or a file.")
    if isinstance(source, nn.Module):
        network, stated, own = pixel_module(source), {}, []
    elif into is None and source.header["model"]["kind"] == "custom":
        raise InputError(f"The network of {source.path} needs your own code. Build it, and pass it as into=.")
    else:
        network = source.build(**overrides) if into is None else load_into(into, source)
        stated = migrate_preprocessing(source.header, source.path)
        own = _results_of_run(source, {**describe(network), **(code or {})}, network)
    _check_measured_on(network, results)
    if shape := noted_image_shape(network) or (results and results[0].protocol["image_shape"]):
        stated.setdefault("image_shape", shape)
    if classes is not None:
        stated["classes"] = list(map(str, check_list("classes", classes)))
    write_onnx(file, network, stated, listed := [*own, *results], images, origin)
    return listed


def export_model(
    path: PathLike | nn.Module,
    output_dir: PathLike,
    *,
    format: str | None = None,
    results: Sequence[Result] = (),
    into: nn.Module | None = None,
    images: Tensor | None = None,
    classes: Sequence[str] | None = None,
    **overrides: Any,
) -> list[Result]:
    """Write a network as a folder that timm, `load_model` and the Hugging Face hub can read, or as ONNX.

    The folder holds `config.json`, `model.safetensors` and a model card, `README.md`. After
    `import ra_blocks`, `timm.create_model("local-dir:FOLDER", pretrained=True)` loads it. A
    `TimmClassifier` is exported as timm's own architecture, so timm returns it without its normalisation.
    The config of a run's export has that run's size, crop and interpolation, for timm's transform.
    A network whose code is your own is loaded with `load_model(folder, into=network)` instead.

    An ONNX file maps `pixels` (N, C, H, W) in [0, 1] to `logits`, at any batch size and in eval mode. Its
    metadata has the classes, the resizing and the results. It is written only if onnxruntime gives the
    network's logits, on clean and on attacked images. It needs the extra `onnx`.

    Args:
        path: A run folder, a checkpoint, an export or pretrained weights, as for `load_model`. It can
            also be a network in memory, or a training method that holds one.
        output_dir: The folder to write, which must be new or empty. It appears whole or not at all. For
            ONNX, it is a new file that ends in `.onnx`, or any folder to write `model.onnx` into.
        format: `"timm"` or `"onnx"`. `None` means timm, unless `output_dir` ends in `.onnx`.
        results: Further results to list, which must have been measured on these weights.
        into: For ONNX, a network of your own to load the weights of `path` into, as for `load_model`.
        images: For ONNX, pixels (N, C, H, W), on the first eight of which the file is compared with the
            network. `None` takes seeded noise, if the network or its file states a size.
        classes: For ONNX, a name for each logit. `None` takes those of the file.
        **overrides: For a file, spec fields to replace, as for `load_model`.

    Returns:
        The results that it lists: those of the run that were measured on exactly this network and
        these weights, and then `results`.

    Raises:
        InputError: If the network cannot be loaded, or the folder is in use or cannot be written. For
            ONNX, also if the network is random, cannot be converted, or differs from its file.

    Examples:
        >>> import os
        >>> from ra_blocks import export_model, load_model
        >>> export_model("ra_wrn_tiny.digits", "exported")  # Usually a run folder.
        []
        >>> sorted(os.listdir("exported"))
        ['README.md', 'config.json', 'model.safetensors']
        >>> load_model("exported").spec.widths
        (8, 32, 64)
        >>> export_model("ra_wrn_tiny.digits", "deployed", format="onnx")
        []
        >>> os.listdir("deployed")
        ['model.onnx']
    """
    options: dict[str, Any] = {"into": into, "images": images, "classes": classes}
    if is_onnx(format, output_dir):
        file = onnx_destination(output_dir)
        given = path if isinstance(path, nn.Module) else read_saved_model(path, infer=into is None)
        return export_onnx(given, file, results=results, overrides=overrides, **options)
    if unused := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{unused[0]}= is for format='onnx'. Add that, or leave it out.")
    source = path if isinstance(path, nn.Module) else read_saved_model(path)
    folder = Path(output_dir).expanduser()
    with file_errors():
        is_taken = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if is_taken:
        raise InputError(f"{folder} exists already. Choose another folder, or remove it.")
    if overrides and (isinstance(source, nn.Module) or needs_code(source.header["model"])):
        raise InputError(f"{', '.join(overrides)} can only change a network that is built from a file.")
    export = _from_module(source) if isinstance(source, nn.Module) else _from_file(source, overrides)

    if results:
        if export.model is None:
            raise InputError(
                "The file's network is built by your own code, so its results cannot be checked against its "
                "weights. Load it with load_model(path, into=network), and export that network."
            )
        _check_measured_on(export.model, results)
    listed = [*export.results, *results]
    shape = {"image_shape": results[0].protocol["image_shape"]} if results else {}
    export = replace(export, header=_at_trained_size(shape | export.header))
    _write(folder, export, _model_card(export, listed))
    return listed
