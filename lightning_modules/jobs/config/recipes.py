"""Where a command trains something other than it seems to."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from lightning_modules.jobs.config import load_config
from lightning_modules.jobs.config.overrides import key_of
from lightning_modules.jobs.config.own_folder import GROUPS
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError
from ra_blocks.records.keys import Role, is_under, keys_with

_TUNED_GROUPS = ("method", "optimizer", "schedule")
"""The groups whose keys a recipe tunes for its own choice."""


def recipe_warnings(jobs: Iterable[Sequence[str]], config_dir: str | None) -> list[str]:
    """The warnings for these jobs, without repeats.

    Hydra lays an experiment's keys over a group, even one that was chosen after it.
    """
    found: list[str] = []
    for job in dict.fromkeys(tuple(o if key_of(o) in GROUPS else key_of(o) for o in job) for job in jobs):
        typed = {key_of(override): override for override in job}
        if "optimizer.name" in typed and "optimizer.lr" not in typed:
            found.append(
                "optimizer.name changes the optimiser, but keeps the rate and weight decay of the one that "
                "it replaces. Set optimizer.lr and optimizer.weight_decay, or set them to null for the "
                "new optimiser's defaults."
            )
        if "experiment" in typed:
            with suppress(InputError):  # A user's experiment need not be whole without the other overrides.
                found += _warnings_for(typed, config_dir)
    return list(dict.fromkeys(found))


def _warnings_for(typed: Mapping[str, str], config_dir: str | None) -> list[str]:
    named, found = typed["experiment"], []
    recipe = load_config("train", [named], config_dir)
    published = (recipe["recipe"] or {}).get("published")
    if published and not any(key.partition(".")[0] in ("model", "ablation") for key in typed):
        found.append(
            f"{named} names no network, so this trains {recipe['model']['name']}. "
            f"Its published figures are for model={some_of(list(published), 8)}."
        )
    for group in sorted(typed.keys() & _TUNED_GROUPS):
        alone, mixed = (load_config("train", [*o, typed[group]], config_dir)[group] for o in ([], [named]))
        kept = [
            f"{group}.{k}={v}" for k, v in mixed.items() if v != alone.get(k) and f"{group}.{k}" not in typed
        ]
        choices = [key.partition(".")[2] for key in keys_with(Role.CHOICE) if is_under(key, [group])]
        if kept and any(recipe[group].get(key) != mixed.get(key) for key in choices):
            found.append(
                f"{typed[group]} takes {', '.join(kept)} from {named}, whose values are meant for "
                f"another {group}. To use other values, set these keys."
            )
    return found
