"""Where a command that names an experiment trains something other than it seems to."""

from collections.abc import Mapping, Sequence

from lightning_modules.jobs.config import load_config
from lightning_modules.jobs.overrides import key_of

_CHOICES = {"method": "_target_", "optimizer": "name", "schedule": "_target_"}
"""The groups whose keys a recipe tunes for its own choice, each with the key that tells choices apart."""


def surprises(overrides: Sequence[str], config_dir: str | None) -> list[str]:
    """For one job. Hydra lays an experiment's keys over a group, even one that was chosen after it."""
    typed = {key_of(override): override for override in overrides}
    try:
        return _surprises(typed, config_dir) if "experiment" in typed else []
    except ValueError:  # A user's experiment need not be whole without the job's other overrides.
        return []


def _surprises(typed: Mapping[str, str], config_dir: str | None) -> list[str]:
    named, found = typed["experiment"], []
    recipe = load_config("train", [named], config_dir)
    published = (recipe["recipe"] or {}).get("published")
    if published and not any(key.partition(".")[0] in ("model", "ablation") for key in typed):
        found.append(
            f"{named} names no network, so this trains {recipe['model']['name']}. "
            f"Its published figures are for model={' or '.join(published)}."
        )
    for group in sorted(_CHOICES.keys() & typed.keys()):
        alone, mixed = (load_config("train", [*o, typed[group]], config_dir)[group] for o in ([], [named]))
        kept = [
            f"{group}.{k}={v}" for k, v in mixed.items() if v != alone.get(k) and f"{group}.{k}" not in typed
        ]
        if kept and recipe[group].get(_CHOICES[group]) != mixed.get(_CHOICES[group]):
            found.append(f"{typed[group]} takes {', '.join(kept)} from {named}, which has another {group}.")
    return found
