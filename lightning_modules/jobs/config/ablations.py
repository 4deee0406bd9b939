"""Named ablations: from `ablation=NAME` to the overrides of a sweep, and from a variant to its network."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_modules.jobs.config.composing import combinations, first_job, load_config
from lightning_modules.jobs.config.model import ModelConfig, SpecModel, parse_model
from lightning_modules.jobs.config.overrides import key_of
from lightning_modules.jobs.config.targets import import_modules
from ra_blocks.arguments import check_choice
from ra_blocks.design.variants import across_wd_ratios, roadmap_with_equal_macs
from ra_blocks.errors import InputError
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.keys import is_under

SCALES = ("paper", "laptop")


def with_spec(model: ModelConfig) -> SpecModel:
    if not isinstance(model, SpecModel):
        raise InputError(f"The model {model.label} has no spec to vary. Choose a preset, or model=spec.")
    return model


def variants(ablation: Mapping[str, Any], baseline: NetworkSpec) -> dict[str, NetworkSpec]:
    listed = ablation.get("variants") or {}
    if isinstance(listed, Mapping):
        return {str(name): baseline.replace(**fields or {}) for name, fields in listed.items()}
    if check_choice("ablation.variants", listed, ("roadmap", "wd_ratios")) == "roadmap":
        return roadmap_with_equal_macs(baseline)
    return across_wd_ratios(baseline, ablation.get("count", 24))


def expand(overrides: Sequence[str], config_dir: str | None, *, multirun: bool) -> list[str]:
    """The ablation's overrides at the chosen scale, then the user's.

    Choosing a key or a group drops what the ablation says about it, so `model=mine` is not reshaped.
    Choosing an experiment does the same for `data` and `trainer`.
    """
    typed = {key_of(override): override for override in overrides}
    if "ablation" not in typed or typed["ablation"] == "ablation=null":
        if "scale" in typed:
            raise InputError("scale= sizes a named sweep. Add ablation=NAME.")
        return list(overrides)
    named = [typed[key] for key in ("ablation", "scale") if key in typed]
    if several := [override for override in named if "," in override]:
        raise InputError(f"{several[0]} names several sweeps. Run them one at a time.")
    chosen = load_config("train", named, config_dir)
    scale = check_choice("scale", chosen["scale"] or "paper", SCALES)
    taken = {*typed, *(("data", "trainer") if "experiment" in typed else ())} - {"ablation"}
    supplied = [o for o in map(str, chosen["ablation"].get(scale) or ()) if not is_under(key_of(o), taken)]
    merged = [*supplied, *overrides]
    if "variant" not in typed and chosen["ablation"].get("variants"):
        first = load_config("train", first_job(merged), config_dir)
        import_modules(first["imports"])
        networks = variants(first["ablation"], with_spec(parse_model(first["model"])).spec())
        merged.append(f"variant={','.join(networks)}")
    if not multirun and len(jobs := combinations(merged)) > 1:
        raise InputError(f"{typed['ablation']} is a sweep of {len(jobs)} jobs. Add -m.")
    return merged
