"""Results and saved progress of earlier releases, in today's form."""

from collections.abc import Mapping
from typing import Any

_CODES_BY_PREFIX = {
    "Vanishing gradients": "vanishing_gradients",
    "Unbounded budget": "unbounded_budget",
    "Black box": "black_box",
    "Masked gradients": "masked_gradients",
    "Random outputs": "masked_gradients",  # Release 0.1 attacked a random model without EOT.
    "Reduced": "reduced",
    "Not a transfer": "own_source",
}


def _warning_code(warning: str) -> str | None:
    """Releases 0.1 and 0.2 stored a warning's text alone."""
    if "It weakens these attacks." in warning:
        return "weakening_head"
    return next((code for prefix, code in _CODES_BY_PREFIX.items() if warning.startswith(prefix)), None)


def _outdated_protocol(result: Mapping[str, Any]) -> str | None:
    # `fast` had its first stage alone in release 0.1, and under `escalate=False` in 0.2.
    if result["suite"] == "fast" and any(
        attack["name"] == "fast" and "protocol" not in attack["settings"] for attack in result["attacks"]
    ):
        return "fast 0.1"
    # Release 0.1 kept no score for each image, so its headline cannot become the mean over corruptions.
    if result["suite"] == "corruptions" and "robust_shares" not in result["images"]:
        return "the worst corruption"
    return None


def migrate_result(result: Mapping[str, Any]) -> dict[str, Any]:
    """A result's content with `warning_codes`, and with `outdated` as the `Result` has it."""
    codes = {text: code for text in result["warnings"] if (code := _warning_code(text))}
    return {"warning_codes": codes, **result, "outdated": _outdated_protocol(result)}


def migrate_chunk(chunk: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 left no attack out."""
    return {"left_out": {}, **chunk}
