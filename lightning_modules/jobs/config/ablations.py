"""Named ablations: from `ablation=NAME` to the overrides of a sweep, and from a variant to its network."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_modules.jobs.config.composing import combinations, first_job, load_config
from lightning_modules.jobs.config.model import ModelConfig, SpecModel, parse_model
from lightning_modules.jobs.config.overrides import key_of
from lightning_modules.jobs.config.retrofit import RetrofitConfig
from lightning_modules.jobs.config.targets import import_modules
from ra_blocks.core.arguments import check_choice, check_mapping
from ra_blocks.core.errors import InputError
from ra_blocks.design.variants import across_wd_ratios, beside_ra_wrn, roadmap_with_equal_macs
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.keys import is_under

SCALES = ("paper", "laptop")


def with_spec(model: ModelConfig) -> SpecModel:
    if not isinstance(model, SpecModel):
        raise InputError(f"The model {model.label} has no spec to vary. Choose a preset, or model=spec.")
    return model


def _listed(ablation: Mapping[str, Any]) -> dict[str, dict[str, Any]] | None:
    """What each variant changes, or `None` where the variants are computed from the model."""
    listed = ablation.get("variants") or {}
    if not isinstance(listed, Mapping):
        return None
    return {str(name): check_mapping(f"The variant {name}", keys or {}) for name, keys in listed.items()}


def variants(ablation: Mapping[str, Any], baseline: NetworkSpec) -> dict[str, NetworkSpec]:
    if (listed := _listed(ablation)) is not None:
        fields = {name: {k: v for k, v in keys.items() if k != "retrofit"} for name, keys in listed.items()}
        return {name: baseline.replace(**changes) for name, changes in fields.items()}
    kind = check_choice(
        "ablation.variants", ablation["variants"], ("roadmap", "wd_ratios", "ra_at_equal_macs")
    )
    if kind == "wd_ratios":
        return across_wd_ratios(baseline, ablation.get("count", 24))
    return roadmap_with_equal_macs(baseline) if kind == "roadmap" else beside_ra_wrn(baseline)


def retrofits_only(ablation: Mapping[str, Any]) -> bool:
    """Whether the variants change no spec field, so that any model can take them."""
    listed = _listed(ablation) or {}
    changed = {key for keys in listed.values() for key in keys}
    return changed == {"retrofit"}


def with_variant(model: ModelConfig, ablation: Mapping[str, Any], variant: str | None) -> ModelConfig:
    """The model with the variant's `retrofit`, if it has one."""
    if variant is None or not (listed := _listed(ablation)):
        return model
    keys = listed[check_choice("variant", variant, listed)]
    return replace(model, retrofit=RetrofitConfig.parse(keys["retrofit"])) if "retrofit" in keys else model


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
    if "variant" in typed and not multirun:  # One row, run by itself, takes the sweep's first seed.
        supplied = [first_job([o])[0] if key_of(o) == "seed" else o for o in supplied]
    merged = [*supplied, *overrides]
    if "variant" not in typed and chosen["ablation"].get("variants"):
        first = load_config("train", first_job(merged), config_dir)
        import_modules(first["imports"])
        names: Iterable[str] = _listed(first["ablation"]) or ()
        if not retrofits_only(first["ablation"]):
            names = variants(first["ablation"], with_spec(parse_model(first["model"])).spec())
        merged.append(f"variant={','.join(names)}")
    if not multirun and len(jobs := combinations(merged)) > 1:
        raise InputError(f"{typed['ablation']} is a sweep of {len(jobs)} jobs. Add -m.")
    return merged
