"""Any timm model as a classifier of pixels in [0, 1]."""

import inspect
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ra_blocks.core.arguments import check_bool, check_size, suggestion
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.layers.normalization import Normalize, check_statistics, fit_statistics
from ra_blocks.models.weights import note_trained

# timm has no error class of its own: it reports a bad name, argument or file as any of these.
_BUILD_ERRORS = (RuntimeError, TypeError, ValueError, KeyError, AssertionError)
_FILE_ERRORS = (OSError, EOFError, SafetensorError, pickle.UnpicklingError)


def check_timm_name(name: object) -> str:
    """Accept only names in timm's registry, which fetch nothing and open no file."""
    if not isinstance(name, str) or ":" in name or not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. {suggestion(name, timm.list_models())}".strip())
    return name


def names_weights(name: object) -> bool:
    """Whether a name for timm has a tag or a source, and so stands for trained weights."""
    return isinstance(name, str) and any(mark in name for mark in ".:/") and not name.endswith(".untrained")


def timm_source(path: object) -> str | None:
    """The name under which timm has the weights that `path` stands for, unless it is meant as a file."""
    name = str(path)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return name
    tagged = name.removeprefix("timm/")
    is_known = timm.is_model(tagged) and tagged in timm.list_pretrained(f"{tagged.partition('.')[0]}.*")
    return tagged if is_known and not Path(name).exists() else None


class TimmClassifier(nn.Module):
    """Any timm model, with its input normalisation moved inside so that it takes pixels in [0, 1].

    It maps pixels (N, C, H, W) to logits (N, num_classes). The timm model is the attribute `network`.

    Args:
        name: A name for `timm.create_model`, such as `"resnet18.a1_in1k"`, `"hf-hub:org/name"` or
            `"local-dir:folder"`.
        pretrained: Whether to load the model's pretrained weights, which timm downloads if need be.
            `None` loads them if the name has a tag or a source.
        input_size: The images' (height, width). A model from timm's registry that has a fixed input size,
            such as a ViT, is built for it. `None` takes the size in the model's `pretrained_cfg`.
        mean: What to subtract from the pixels: one value for each channel, or a list of one for all.
            `None` takes it from the model's `pretrained_cfg`.
        std: What to divide them by, in the same form.
        **args: Further arguments for `timm.create_model`, such as `num_classes` or `in_chans`.

    Raises:
        InputError: If timm does not know the name, or cannot fetch or build the model.

    Examples:
        >>> import torch
        >>> from ra_blocks import TimmClassifier
        >>> model = TimmClassifier("resnet10t", num_classes=5).eval()
        >>> model.normalize
        Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
        >>> model(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 5])
    """

    def __init__(
        self,
        name: str,
        *,
        pretrained: bool | None = None,
        input_size: Sequence[int] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        **args: Any,
    ) -> None:
        super().__init__()
        pretrained = names_weights(name) if pretrained is None else check_bool("pretrained", pretrained)
        if input_size:
            sides = tuple(input_size) if isinstance(input_size, Sequence) else input_size
            input_size = check_size("input_size", sides)
        try:
            if not isinstance(name, str) or ":" not in name:
                known = timm.get_pretrained_cfg(check_timm_name(name))
                if input_size and known and known.fixed_input_size:
                    args.setdefault("img_size", list(input_size))
            network: Any = timm.create_model(name, pretrained=pretrained, **args)
        except InputError:
            raise
        except _FILE_ERRORS as error:
            raise InputError(
                f"timm cannot fetch or read the files of {name!r} ({first_line(error)}). "
                "Check the name and the connection, or name a downloaded copy as local-dir:DIR."
            ) from error
        except _BUILD_ERRORS as error:
            if error.args == ("architecture",):
                raise InputError(
                    f"{name} holds no model of timm's. Build its network with its own code, and pass that as "
                    "model=python. An export's weights then load with checkpoint=DIR or load_model(into=)."
                ) from None
            raise InputError(
                f"timm cannot build {name!r} with {args} ({first_line(error)}). "
                "Check the name and these arguments."
            ) from error
        if pretrained or args.get("checkpoint_path"):
            note_trained(network)
        cfg = network.pretrained_cfg
        channels = args.get("in_chans") or cfg["input_size"][0]
        mean, std = (
            fit_statistics(cfg[key], channels) if given is None else check_statistics(key, given, channels)
            for key, given in (("mean", mean), ("std", std))
        )
        self.has_dropped_classifier = (
            pretrained and network.num_classes != cfg.get("num_classes") and not args.get("checkpoint_path")
        )
        self.normalize = Normalize(mean, std)
        self.network = network
        self.in_chans, self.num_classes = channels, network.num_classes
        self.input_size = tuple(input_size or cfg["input_size"][1:])
        saved_args = getattr(network, "pretrained_model_args", {})
        tag = None if ":" in name else cfg.get("tag")  # The registry may not know a tag from elsewhere.
        self.description: dict[str, Any] = {
            "name": f"{cfg['architecture']}.{tag}" if tag else cfg["architecture"],
            "args": {**saved_args, **args, "in_chans": channels, "num_classes": self.num_classes},
            "input_size": list(self.input_size),
            "mean": list(mean),
            "std": list(std),
        }

    def forward(self, x: Tensor) -> Tensor:
        return self.network(self.normalize(x))


def any_size_arguments(name: str) -> dict[str, bool]:
    """The arguments with which a timm model of a fixed input size, such as a ViT, takes other sizes too."""
    if ":" in name or not getattr(timm.get_pretrained_cfg(check_timm_name(name)), "fixed_input_size", False):
        return {}
    with torch.device("meta"):
        accepted = inspect.signature(type(timm.create_model(name))).parameters
    switches = {"dynamic_img_size": True, "strict_img_size": False}
    return {key: value for key, value in switches.items() if key in accepted}
