"""One result as a table, for the terminal and for notebooks."""

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.text import html_output, html_table, html_warning
from ra_blocks.evaluation.class_names import class_name
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Result, accuracy_interval
from ra_blocks.evaluation.suite import Figure
from ra_blocks.evaluation.suites import suite_of


def summary_rows(result: Result, split: str | None = None) -> list[list[str]]:
    """The clean accuracy, the suite's summary and the curve, as rows of text with the header first.

    Args:
        split: What the header calls the images, such as `"test"`. By default the result's context says.
    """

    def row(figure: Figure, mark: str) -> list[str]:
        low, high = accuracy_interval(figure.accuracy, result.samples)
        interval = f"{low:.1%} – {high:.1%}" if figure.has_interval else ""
        return [figure.label, f"{figure.accuracy:.2%}{mark}", interval]

    by_class = result.class_accuracies
    label = min(by_class, key=by_class.__getitem__)
    names = result.context["data"]["classes"] if "data" in result.context else []
    name = class_name(label, names, result.protocol["classes"]) or f"no. {label}"
    worst = Figure(f"worst class ({name})", by_class[label], has_interval=False)
    curve = [Figure(f"at eps {format_eps(point['eps'])}", point["robust_accuracy"]) for point in result.curve]
    attacked = [*suite_of(result).summary(result), worst, *curve]
    rows = [row(Figure("clean", result.clean_accuracy), "")]
    rows += [row(figure, SUSPECT_MARK * result.is_suspect) for figure in attacked]
    split = split or result.context.get("split")
    images = f"{result.samples:,} {split} images" if split else f"{result.samples:,} images"
    threat = "" if result.eps is None else f", {result.norm} eps {format_eps(result.eps)}"
    return [[images + threat, "accuracy", "95% interval"], *rows]


def _caption(result: Result) -> str:
    protocol = result.protocol
    attacks = ", ".join(attack["name"] for attack in result.attacks)
    suite = result.suite if attacks in ("", result.suite) else f"{result.suite} ({attacks})"
    threat = "" if result.eps is None else f" at {result.norm} eps {format_eps(result.eps)}"
    doubt = f" {SUSPECT_NOTE}" if result.is_suspect else ""
    return (
        f"Suite {suite}{threat}, with seed {protocol['seed']}, on {result.samples:,} of "
        f"{protocol['available']:,} images. Weights {protocol['weights_sha256'][:12]}. "
        f"The intervals cover the choice of images, and not the noise of training.{doubt}"
    )


def summary_html(result: Result) -> str:
    """The summary with its protocol, the suite's further table if it has one, and the warnings."""

    def table(rows: list[list[str]], caption: str = "") -> str:
        return html_table(rows[0], rows[1:], [column > 0 for column in range(len(rows[0]))], caption)

    tables = [table(summary_rows(result), _caption(result))]
    if details := suite_of(result).details(result):
        tables.append(table(details))
    return html_output([*tables, *map(html_warning, result.warnings)])
