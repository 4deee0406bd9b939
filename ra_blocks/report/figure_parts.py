"""What the figures of a study share: their frames, labels, styles, error bars and captions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ra_blocks.attacks.norms import format_eps
from ra_blocks.report.painters import (
    Drawing,
    Style,
    frame_of,
    series,
)
from ra_blocks.report.plots import Plot, shorten
from ra_blocks.report.significance import Span
from ra_blocks.report.study import Kind, Setting, Study
from ra_blocks.report.wording import NORMS, formal_name

if TYPE_CHECKING:
    from pandas import DataFrame

INTERVAL = ["95% interval low", "95% interval high"]


def setting_columns(study: Study, setting: Setting, keys: Sequence[str] | None = None) -> dict[str, object]:
    """The start of a frame's row: the setting, and its value of each swept key."""
    suspect = {"suspect": "yes" if setting.mark else "no"} if study.footnote else {}
    return {"setting": setting.name, **setting.values(study.keys if keys is None else keys), **suspect}


def accuracy_frame(
    study: Study, settings: Sequence[Setting], keys: Sequence[str] | None = None
) -> "DataFrame":
    """A row for each setting, with its accuracies in per cent and its number of seeds."""

    def row(s: Setting) -> dict[str, object]:
        fractions = {"robust % mean": s.robust, "robust % sd": s.robust_sd}
        fractions |= {"clean % mean": s.clean, "clean % sd": s.clean_sd}
        accuracies = {name: None if value is None else 100 * value for name, value in fractions.items()}
        return {**setting_columns(study, s, keys), **accuracies, "seeds": len(s.seeds)}

    return frame_of(map(row, settings))


def captioned(study: Study, drawing: Drawing, name: str, caption: str) -> Plot:
    """The figure, with the protocol in its caption. The note on suspect accuracies is drawn on it too."""
    return drawing.plot(name, caption + study.setup, study.footnote.strip())


def best_settings(study: Study, settings: Sequence[Setting], limit: int) -> tuple[list[Setting], str]:
    """The baseline and the best settings, `limit` in all, and a note for the caption if any are left out."""
    kept = set(sorted(settings, key=lambda setting: (setting is not study.baseline, -setting.robust))[:limit])
    note = f" It leaves out the least accurate {len(settings) - limit:,} of {len(settings):,} settings."
    return [setting for setting in settings if setting in kept], note if len(settings) > limit else ""


def styles_of(settings: Sequence[Setting], names: Sequence[str]) -> dict[str, Style]:
    """Each setting's own style. Where two of those share a marker, the figure deals out the styles anew."""
    own = [series(setting.style) for setting in settings]
    are_distinct = len({style["marker"] for style in own}) == len(own)
    return dict(zip(names, own if are_distinct else map(series, range(len(own))), strict=True))


def marked_names(settings: Sequence[Setting]) -> list[str]:
    return [setting.name + setting.mark for setting in settings]


def with_attack(study: Study, label: str = "") -> str:
    """An axis's label, with the attack and its budget on a further line. By default it is the accuracy's."""
    norm, eps = study.protocol.norm, study.protocol.eps
    budget = "" if eps is None else f", {NORMS.get(str(norm), norm)} {format_eps(eps)}"
    return f"{label or f'{study.short_measure} (%)'}\n{shorten(formal_name(study.attack), 25)}{budget}"


def error_bar(mean: float, half_width: float | None) -> Span:
    """The ends of an error bar in per cent, which stay within 0 and 100."""
    return max(100 * (mean - (half_width or 0)), 0), min(100 * (mean + (half_width or 0)), 100)


def deviations(settings: Sequence[Setting], kind: Kind = "robust") -> list[Span]:
    return [error_bar(getattr(setting, kind), getattr(setting, f"{kind}_sd")) for setting in settings]


def bars_note(settings: Sequence[Setting], what: str = "one standard deviation") -> str:
    return f" Bars are {what} over seeds." if any(len(setting.seeds) > 1 for setting in settings) else ""


def robust_axis(study: Study, settings: Sequence[Setting], bars: Sequence[Span] = ()) -> dict[str, Any]:
    """The arguments of `lines` and `scatter` that put each setting's robust mean on the upright axis."""
    marks = [setting.mark for setting in settings]
    return {
        "y": "robust % mean",
        "ylabel": with_attack(study),
        "bars": bars or deviations(settings),
        "marks": marks,
    }
