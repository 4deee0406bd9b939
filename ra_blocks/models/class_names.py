"""The names by which a network knows its classes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

_imagenet = functools.cache(ImageNetInfo)


def timm_labels(config: Mapping[str, Any]) -> list[str]:
    """The `label_names` of timm's config, which it keeps as a list, or by index where there are gaps."""
    names = config.get("label_names") or []
    if isinstance(names, Mapping):
        names = [names.get(str(index), names.get(index, index)) for index in range(config["num_classes"])]
    return list(map(str, names))


def _wordnet_descriptions(names: Sequence[str]) -> list[str]:
    """Such as "tench, Tinca tinca" for n01440764. There are none unless every name is such an id."""
    if not all(name[:1] == "n" and name[1:].isdigit() for name in names):
        return []
    try:
        return [_imagenet("imagenet-1k").label_name_to_description(name) for name in names]
    except KeyError:
        return []


def class_namings(
    model: nn.Module, stated: Sequence[str] | None = None, outputs: int | None = None
) -> list[list[str]]:
    """Every way in which `model` names its classes, each as a list with a name for each logit.

    A name can repeat within a list, as ImageNet's "crane" does.

    Args:
        stated: The classes in its file's header. They overrule timm's, which outlive fine-tuning.
        outputs: The number of its logits, for a network that does not say.
    """
    layers = list(model.modules())
    config: dict[str, Any] = next(
        (vars(m)["pretrained_cfg"] for m in layers if "pretrained_cfg" in vars(m)), {}
    )
    outputs = outputs or next((vars(m)["num_classes"] for m in layers if "num_classes" in vars(m)), None)
    names = list(stated or ())
    if not names and len(labels := timm_labels(config)) == outputs:
        names = labels
    if not names and (subset := infer_imagenet_subset({"num_classes": outputs})):
        names = _imagenet(subset).label_names()
    if not names:
        return []
    described = config.get("label_descriptions") or {}
    namings = [names]
    for texts in ([described.get(name, "") for name in names], _wordnet_descriptions(names)):
        if texts and all(texts):
            namings += [texts, [text.partition(",")[0] for text in texts]]
    return [list(naming) for naming in dict.fromkeys(map(tuple, namings))]
