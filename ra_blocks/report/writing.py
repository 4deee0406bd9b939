"""A report's folder: the page, and each table and figure as files."""

import base64
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ra_blocks.arguments import some_of
from ra_blocks.errors import InputError
from ra_blocks.io.files import PathLike, atomic_write
from ra_blocks.io.text import printable, read_text, write_csv, write_text
from ra_blocks.records.reading import Problem, find_records
from ra_blocks.report.sections import Section, build_sections
from ra_blocks.report.study_tables import problems_table
from ra_blocks.report.tables import Number, TextTable
from ra_blocks.search.nares_table import ARCHIVE_SUFFIXES

_MANIFEST = ".report-files"


@dataclass(frozen=True)
class Report:
    """`problems` has the `path`, `state` and `message` of each record left out. `sections` is not public."""

    page: Path
    sections: Sequence[Section]
    problems: Sequence[Problem]


def _page(title: str, sections: Sequence[Section], left_out: TextTable) -> str:
    import jinja2

    files = resources.files("ra_blocks.report")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.tests["figure"] = lambda cell: isinstance(cell, Number)
    style, script, template = (
        (files / f"page.{end}").read_text("utf-8") for end in ("css", "js", "html.jinja")
    )
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(row[1] for row in left_out.rows).items()
    )
    return environment.from_string(template).render(
        title=title, sections=sections, left_out=left_out, states=states, style=style, script=script
    )


def _write_files(folder: Path, sections: Sequence[Section], left_out: TextTable) -> None:
    """Files of an earlier report go, so that no stale table is taken for part of this one."""
    numbers = Counter[str]()

    def stem(name: str) -> str:
        numbers[name] += 1
        return name if numbers[name] == 1 else f"{name}-{numbers[name]}"

    tables = [table for section in sections for table in section.tables] + (
        [left_out] if left_out.rows else []
    )
    named_tables = {stem(f"tables/{table.name}"): table for table in tables}
    pictures = {stem(f"figures/{Path(p.name).name}"): p for section in sections for p in section.pictures}
    names = [f"{name}.{end}" for name in named_tables for end in ("csv", "md", "tex")]
    names += [f"{name}.{end}" for name in pictures for end in ("png", "pdf")]
    earlier = set(read_text(folder / _MANIFEST).splitlines()) if (folder / _MANIFEST).is_file() else set()
    for path in (*folder.glob("tables/*"), *folder.glob("figures/*")):
        if path.relative_to(folder).as_posix() in earlier:
            path.unlink()
    write_text(folder / _MANIFEST, "\n".join(names))
    for name, table in named_tables.items():
        write_csv(folder / f"{name}.csv", table.for_csv())
        write_text(folder / f"{name}.md", table.markdown())
        write_text(folder / f"{name}.tex", table.latex())
    for name, picture in pictures.items():
        for end in ("png", "pdf"):
            with atomic_write(folder / f"{name}.{end}") as file:
                file.write(getattr(picture, end))


def write_report(
    paths: PathLike | Iterable[PathLike], output_dir: PathLike | None = None, *, baseline: str | None = None
) -> Report:
    """Write `index.html`, `tables/` and `figures/`. The returned `page` is the first of these.

    Args:
        paths: Folders of runs, sweeps, evaluations or searches, result files, or NARes's table.
        output_dir: `report` in the folder given, or `runs/report` for several, unless set.
        baseline: The setting that others are compared with: the one named `baseline`, else the first.
    """
    given = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    tables = [path for path in given if path.suffix in (".jsonl", *ARCHIVE_SUFFIXES) and path.is_file()]
    records = find_records(path for path in given if path not in tables)
    usual = given[0] / "report" if len(given) == 1 and given[0].is_dir() else "runs/report"
    folder = Path(output_dir or usual).expanduser()
    if not (folder / _MANIFEST).exists() and any(
        (folder / n).exists() for n in ("index.html", "tables", "figures")
    ):
        raise InputError(
            f"{folder} has an index.html, tables or figures of its own. Choose another output_dir."
        )
    sections = build_sections(records, tables, baseline)
    if not sections and not records.problems:
        raise InputError(f"There is no run, evaluation or search in {', '.join(map(str, given))}.")
    left_out = problems_table(list(dict.fromkeys(records.problems)))
    _write_files(folder, sections, left_out)
    write_text(
        folder / "index.html",
        _page(printable(some_of([path.resolve().name for path in given])), sections, left_out),
    )
    return Report(folder / "index.html", sections, records.problems)
