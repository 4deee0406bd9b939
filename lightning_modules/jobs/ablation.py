"""Named ablations: from `ablation=NAME` to the overrides of a sweep, and from a variant to its network."""

from collections.abc import Mapping, Sequence

from lightning_modules.jobs import config as configs
from lightning_modules.jobs.config import Config
from lightning_modules.jobs.overrides import key_of
from lightning_modules.jobs.specs import build_spec
from ra_blocks.arguments import check_choice
from ra_blocks.design.variants import across_wd_ratios, roadmap_with_equal_macs
from ra_blocks.errors import InputError
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.keys import is_under

SCALES = ("paper", "laptop")


def variants(ablation: Config, baseline: NetworkSpec) -> dict[str, NetworkSpec]:
    listed = ablation.get("variants") or {}
    if isinstance(listed, Mapping):
        return {str(name): baseline.replace(**fields or {}) for name, fields in listed.items()}
    if check_choice("ablation.variants", listed, ("roadmap", "wd_ratios")) == "roadmap":
        return roadmap_with_equal_macs(baseline)
    return across_wd_ratios(baseline, ablation.get("count", 24))


def vary(config: Config, baseline: NetworkSpec) -> NetworkSpec:
    """The network of `config["variant"]`, or the baseline where there is none."""
    if config["variant"] is None:
        return baseline
    if not (config.get("ablation") or {}).get("variants"):
        raise InputError(f"variant={config['variant']} needs an ablation that has variants, such as roadmap.")
    networks = variants(config["ablation"], baseline)
    return networks[check_choice("variant", str(config["variant"]), networks)]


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
    chosen = configs.load_config("train", named, config_dir)
    scale = check_choice("scale", chosen["scale"] or "paper", SCALES)
    taken = {*typed, *(("data", "trainer") if "experiment" in typed else ())} - {"ablation"}
    supplied = [o for o in map(str, chosen["ablation"].get(scale) or ()) if not is_under(key_of(o), taken)]
    merged = [*supplied, *overrides]
    if "variant" not in typed and chosen["ablation"].get("variants"):
        first = configs.load_config("train", configs.combinations(merged)[0], config_dir)
        merged.append(f"variant={','.join(variants(first['ablation'], build_spec(first['model'])))}")
    if not multirun and len(jobs := configs.combinations(merged)) > 1:
        raise InputError(f"{typed['ablation']} is a sweep of {len(jobs)} jobs. Add -m.")
    return merged
