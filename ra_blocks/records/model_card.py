"""The model card of an export."""

from collections.abc import Mapping, Sequence
from typing import Any

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.text import escape_markdown
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Result
from ra_blocks.evaluation.suites import suite_of
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.layers.norms import NORM_LAYERS
from ra_blocks.models.parts import BLOCKS, STEMS
from ra_blocks.records.preprocessing import PREPROCESSING

_BUILT_IN = {"block": BLOCKS.built_in, "stem": STEMS.built_in, "norm_layer": NORM_LAYERS.built_in}
_BUILT_IN |= dict.fromkeys(("activation", "stem_activation", "se_activation"), ACTIVATIONS.built_in)


def _registered_parts(description: Mapping[str, Any]) -> list[str]:
    named = [(field, name) for field, name in description.get("spec", {}).items() if field in _BUILT_IN]
    for edit in description.get("retrofit", ()):
        named += [("activation", edit[key]) for key in ("new", "activation") if key in edit]
    return [f"{field} {name}" for field, name in dict.fromkeys(named) if name not in _BUILT_IN[field]]


def model_card(
    header: Mapping[str, Any], size: str, results: Sequence[Result], assumed: Mapping[str, Any]
) -> str:
    from jinja2 import Environment, PackageLoader

    templates = Environment(
        loader=PackageLoader("ra_blocks.records", "."), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters |= {
        "text": escape_markdown,
        "eps": format_eps,
        "suite": suite_of,
        "percent": "{:.2%}".format,
    }
    description = header["model"]
    fields = description.get("spec") or {
        k: v for k, v in description.items() if k not in ("kind", "retrofit")
    }
    return templates.get_template("model_card.md.jinja").render(
        kind="custom" if "subclass" in description else description["kind"],
        name=description.get("subclass") or description.get("class"),
        is_retrofitted=header.get("retrofitted", False),
        loader=header.get("loader"),
        has_transform=PREPROCESSING in header,
        description=fields,
        size=size,
        foreign=_registered_parts(description),
        results=results,
        mark=SUSPECT_MARK,
        note=SUSPECT_NOTE,
        assumed=assumed,
    )
