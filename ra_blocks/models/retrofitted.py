"""The timm architecture that an exported retrofit is loaded as: another architecture, with edits."""

from collections.abc import Mapping, Sequence
from typing import Any

import timm
from timm.models import build_model_with_cfg
from timm.models._features import FeatureGetterNet
from torch import nn

from ra_blocks.core.errors import InputError
from ra_blocks.models.descriptions import LOADING_ARGS
from ra_blocks.models.edits import EDITS, apply_edits
from ra_blocks.models.timm_classifier import check_timm_name

RETROFITTED = "ra_retrofit"
"""The architecture that takes another as `base=` with `base_args=`, and makes `edits=` to it."""


def _base(base: str, base_args: Mapping[str, Any], **options: Any) -> nn.Module:
    if refused := sorted(LOADING_ARGS & base_args.keys()):
        raise InputError(f"A retrofitted model's base_args cannot hold {', '.join(refused)}.")
    return timm.create_model(check_timm_name(base), **{**base_args, **options})


def _construct(edits: Sequence[Mapping[str, Any]], **options: Any) -> nn.Module:
    model = apply_edits(_base(**options), edits)
    vars(model)[EDITS] = []  # They are among this architecture's arguments, and must not be made twice.
    return model


def create_retrofitted(pretrained: bool, options: dict[str, Any]) -> nn.Module:
    options = {"base": "ra_net", "base_args": {}, "edits": []} | options
    features: dict[str, Any] = {}
    if options.get("features_only"):
        usual: Any = _base(options["base"], options["base_args"], features_only=True, device="meta")
        # Hooks find the features whatever the edits have wrapped or rerouted.
        kind = "getter" if isinstance(usual, FeatureGetterNet) else "hook"
        indices = usual.out_indices if kind == "getter" else usual.feature_info.out_indices
        features = {"feature_cls": kind, "no_rewrite": True, "out_indices": indices}
    return build_model_with_cfg(_construct, RETROFITTED, pretrained, feature_cfg=features, **options)
