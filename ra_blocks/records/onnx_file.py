"""A network as an ONNX file, which is kept only once onnxruntime has given the network's logits."""

import copy
import importlib
import io
import json
import logging
import math
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from timm.data.constants import DEFAULT_CROP_PCT
from torch import Tensor, nn

from ra_blocks.attacks.classifier import check_pixels, forward_logits
from ra_blocks.attacks.pgd import PGD
from ra_blocks.core.errors import InputError, file_errors, first_line
from ra_blocks.core.files import PathLike, atomic_write
from ra_blocks.core.guard import device_of, differ, eagerly, is_device_error, seed_globally, untouched
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.result import Result, attack_label
from ra_blocks.evaluation.wrappers import count_classes, with_backward_pass
from ra_blocks.models.class_names import class_namings
from ra_blocks.models.tracing import probe_images, stated_size

FORMAT_VERSION = 1
SUFFIX = ".onnx"

COMPARED_IMAGES = 8
TOLERANCE = 1e-4
"""The most by which a logit may differ, as a share of the largest."""

logger = logging.getLogger("ra_blocks")


def onnx_destination(output_dir: PathLike) -> Path:
    """The file to write. What would stop the export at its end is refused here."""
    try:
        for package in ("onnx", "onnxscript", "onnxruntime"):
            importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(f'An ONNX export needs {error.name}. Run: pip install ".[onnx]"') from None
    path = Path(output_dir).expanduser()
    file = path if path.suffix == SUFFIX else path / f"model{SUFFIX}"
    with file_errors():
        if path.is_file() or file.exists():
            taken = path if path.is_file() else file
            raise InputError(f"{taken} exists already. Choose another output_dir, or remove it.")
    return file


class _Logits(nn.Module):
    """One input and one output, whatever the network's signature is and whatever else it returns."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        return forward_logits(self.network, pixels)


def _images(model: nn.Module, shape: Sequence[int] | None, given: Tensor | None) -> Tensor:
    """The images to compare on. Their shape becomes that of the file's input."""
    if given is not None:
        if not isinstance(given, Tensor) or given.dim() != 4 or not len(given):
            raise InputError("images must be a tensor of shape (N, C, H, W), with at least one image.")
        if shape and list(given.shape[1:]) != list(shape):
            raise InputError(f"The images have the shape {list(given.shape[1:])}. Pass ones of {shape}.")
        check_pixels(given := given[:COMPARED_IMAGES])
        return given.detach().cpu().float().clamp(0, 1).contiguous()
    if not shape and (size := stated_size(model)):
        stated = (getattr(getattr(module, "spec", module), "in_chans", 0) for module in model.modules())
        shape = [next(filter(None, stated), 3), *size]
    if not shape:
        raise InputError(
            "The size of the network's images is not known. Pass a few to export_model(images=)."
        )
    return probe_images(model, shape, COMPARED_IMAGES).float()


def _resizing(header: Mapping[str, Any], size: Sequence[int]) -> dict[str, Any]:
    """As the run resized, or as timm does for its weights. Without an interpolation, it is not known."""
    if "preprocessing" in header:
        return {key: header["preprocessing"].get(key) for key in ("resize", "interpolation")}
    if config := header.get("timm"):
        sides = [math.floor(side / config.get("crop_pct", DEFAULT_CROP_PCT)) for side in size]
        mode, interpolation = config.get("crop_mode", "center"), config.get("interpolation", "bicubic")
        if mode == "squash" or (mode == "center" and size[0] == size[1]):
            return {"resize": sides if mode == "squash" else sides[0], "interpolation": interpolation}
    return {"resize": None, "interpolation": None}


def _summary(result: Result) -> dict[str, Any]:
    """Its figures and protocol, without the commands and warnings, which can name local files."""
    own = ("clean_accuracy", "robust_accuracy", "suite", "eps", "norm", "samples", "is_suspect", "is_reduced")
    return {key: getattr(result, key) for key in own} | {
        "attack": attack_label(result),
        "data": result.context.get("data", {}).get("name"),
        "split": result.context.get("split"),
        "image_shape": result.protocol["image_shape"],
    }


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter prints, warns and logs, and on a failure it dumps its graph."""
    disabled, unseen = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(unseen), redirect_stderr(unseen):
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def _refusing(problem: str, remedy: str) -> Iterator[None]:
    """Neither the exporter nor onnxruntime has one class for its errors."""
    try:
        yield
    except Exception as error:
        if is_device_error(error):
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{problem} ({first_line(cause).split('. ')[0]}). {remedy}") from None


def _capture(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    """Left to capture it, `torch.onnx.export` would fix or bound the batch size rather than fail."""
    shapes = ({0: torch.export.Dim("batch")},)
    try:
        return torch.export.export(model, (images,), dynamic_shapes=shapes, strict=False)
    except Exception:
        with suppress(Exception):  # Only this mode keeps `len(images)` open, but it follows less Python.
            return torch.export.export(model, (images,), dynamic_shapes=shapes, strict=True)
        raise


def _convert(model: nn.Module, images: Tensor) -> Any:
    remedy = (
        "Its Python code must not branch on the pixels or the batch size, and must call only operators that "
        "ONNX has. Use torch.where for a branch and x.shape[0] for len(x), or export with format=timm."
    )
    with _refusing("PyTorch cannot convert the network to ONNX", remedy), _silence():
        program: Any = torch.onnx.export(
            _capture(model, images),
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    for graph in program.model.graphs():
        for part in (graph, *graph):
            part.metadata_props.clear()  # It holds stack traces, with this machine's paths.
    return program


def _compare(file: Path, model: nn.Module, images: Tensor, sizes: Sequence[int]) -> float:
    """The largest difference between a logit of the file and of the model."""
    import onnxruntime

    options, gaps = onnxruntime.SessionOptions(), []
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    batches = [batch for size in sizes for batch in images.split(size)]
    with _refusing("onnxruntime cannot run the network", "Replace that operation, or use format=timm."):
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        outputs = [torch.from_numpy(session.run(None, {"pixels": batch.numpy()})[0]) for batch in batches]
    for batch, found in zip(batches, outputs, strict=True):
        wanted = model(batch)
        gaps.append(float((found - wanted).abs().max()) if found.shape == wanted.shape else math.inf)
        if not gaps[-1] <= TOLERANCE * wanted.abs().max():
            raise InputError(
                f"At batch size {len(batch)}, the ONNX file's logits differ from the network's by "
                f"{gaps[-1]:.2g}, so nothing was written. Take out any code that depends on the batch size "
                "or on earlier calls, or export with format=timm."
            )
    return max(gaps)


def _attacked(model: nn.Module, images: Tensor) -> Tensor:
    """The images under attack, for a model that can be compared on them."""
    logits = model(images).detach()
    if not logits.isfinite().all():
        raise InputError("The network gives logits that are not finite. Export an earlier checkpoint.")
    if any(differ(logits, model(images), TOLERANCE) for _ in range(4)):
        raise InputError(
            "The network is random in eval mode, so no ONNX file can be shown to equal it. Export it without "
            "its random part, or with format=timm."
        )
    return PGD(8 / 255, steps=3)(with_backward_pass(model, images[:1])[0], images, logits.argmax(1))


def write_onnx(
    file: Path,
    network: nn.Module,
    header: Mapping[str, Any],
    results: Sequence[Result],
    images: Tensor | None,
    origin: str,
) -> None:
    """Write a `network` that takes pixels. `origin` says in a word or two what the `images` are."""
    model = _Logits(network if device_of(network).type == "cpu" else copy.deepcopy(network).cpu())
    with untouched(model), eagerly(), torch.autocast("cpu", enabled=False):
        seed_globally(0)
        clean = _images(model, header.get("image_shape"), images).clone()
        outputs = count_classes(model, clean[:1], torch.zeros(1))
        # A network of the user's own may have as many classes as ImageNet, and other ones.
        is_published = "timm" in header or ("model" in header and "format_version" not in header)
        classes = header.get("classes")
        namings = class_namings(model, classes, outputs) if classes or is_published else []
        if namings and len(namings[0]) != outputs:
            raise InputError(f"There are {len(namings[0])} class names. Pass classes= with {outputs}.")
        both = torch.cat([clean, _attacked(model, clean)]).contiguous()
        sizes = sorted({1, min(3, len(both)), len(both)})
        metadata = {
            "format_version": FORMAT_VERSION,
            "classes": namings[0] if namings else None,
            "descriptions": namings[1] if len(namings) > 1 else None,
            "channels": clean.shape[1],
            "size": clean.shape[2:],
            **_resizing(header, clean.shape[2:]),
            "bits": header.get("bits"),
            "results": list(map(_summary, results)) or None,
            "weights_sha256": weights_hash(network),
        }
        with torch.no_grad(), tempfile.TemporaryDirectory() as staging:
            program = _convert(model, both[:2].clone())
            program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
            with file_errors():
                program.save(draft := Path(staging, file.name), external_data=False)
            gap = _compare(draft, model, both, sizes)
            # Weights that are too large for one file lie beside it, and go first.
            for part in sorted(Path(staging).iterdir(), reverse=True):
                with atomic_write(file.with_name(part.name)) as target, part.open("rb") as source:
                    shutil.copyfileobj(source, target)
    logger.info(
        "Compared in onnxruntime on %d %s image(s), clean and attacked, at batch sizes %s: "
        "the logits differ by at most %.1e.",
        *(len(clean), "seeded noise" if images is None else origin, sizes, gap),
    )
