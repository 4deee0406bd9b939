"""What older releases stored about networks, as today's code expects it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ra_blocks.core.arguments import check_mapping
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.text import read_yaml

PICKLED_NAMES = {
    "ra_blocks.layers.normalize.Normalize": "ra_blocks.layers.normalization.Normalize",
    "ra_blocks.layers.relaxing.Change": "ra_blocks.models.edits.Change",
    "ra_blocks.layers.relaxing.RelaxingActivation": "ra_blocks.models.edits.RelaxingActivation",
    "ra_blocks.layers.relaxing.settle": "ra_blocks.models.edits._settle_all",
    "ra_blocks.layers.rerouting._new_rerouted": "ra_blocks.models.edits._new_rerouted",
    "ra_blocks.layers.robust_res_block.RobustResBlock": "ra_blocks.layers.blocks.RobustResBlock",
    "ra_blocks.layers.squeeze_excite.IdentitySqueezeExcite": "ra_blocks.models.edits.IdentitySqueezeExcite",
    "ra_blocks.layers.stems.OverlappingPatches": "ra_blocks.models.edits.OverlappingPatches",
    "ra_blocks.models.part_args.PartArgs": "ra_blocks.models.spec.PartArgs",
}
"""What a network that was pickled whole by release 0.2 refers to, and where each of those is now."""


def migrate_spec(
    spec: Mapping[str, Any], registered_stem_reduction: Callable[[], int | None]
) -> dict[str, Any]:
    """Release 0.1 wrote no `first_stride`, and gave the first stage stride 2 after a user's stem of stride 1.

    Args:
        registered_stem_reduction: Gives the factor by which the spec's stem downsamples, or `None` for one of
            ours. Only the stem's code can tell, so it is called only where the answer matters.
    """
    if "first_stride" not in spec and registered_stem_reduction() == 1:
        return {**spec, "first_stride": 2}
    return dict(spec)


def migrate_preprocessing(header: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint of release 0.1 does not say how its images were resized, but its run's config does."""
    run = None if "preprocessing" in header else RunFolder.of_checkpoint(checkpoint)
    if run is None:
        return dict(header)
    config = check_mapping(str(run.config), read_yaml(run.config, is_typed=False))
    data = check_mapping(f"data in {run.config}", config.get("data", {}))
    if not str(data.get("_target_")).startswith("lightning_modules.data."):
        return dict(header)
    stated = {"resize": data.get("resize"), "interpolation": data.get("interpolation", "bilinear")}
    return {**header, "preprocessing": stated}
