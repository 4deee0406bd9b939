"""Fields that older results hold only within their command."""

import re
import shlex
from collections.abc import Mapping
from typing import Any


def context_with_command_fields(context: Mapping[str, Any]) -> Mapping[str, Any]:
    """A result's context with `overrides` and `transfer_source`, which releases 0.1 and 0.2 did not store.

    Both stay absent if the command cannot be split into words.
    """
    if "overrides" in context or "transfer_source" in context:
        return context
    try:
        words = shlex.split(context.get("command", ""))
    except ValueError:  # The quotes of an edited command may not match.
        return context
    fields: dict[str, Any] = {"overrides": [word for word in words if "=" in word or word.startswith("~")]}
    for word in words:
        if typed := re.fullmatch(r"\+*transfer\.source=['\"]?(.+?)['\"]?", word):
            fields["transfer_source"] = typed[1]
    return {**context, **fields}
