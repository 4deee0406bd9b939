"""MkDocs hooks that fill the reference pages from the package, so that they cannot fall behind it."""

import json
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parent.parent


def _configs() -> str:
    files = [ROOT / "conf" / name for name in ("train.yaml", "eval.yaml", "search.yaml")]
    files += [path for path in sorted(ROOT.glob("conf/*/*.yaml")) if path.parent.name != "experiment"]
    return "\n".join(
        f"### {path.relative_to(ROOT / 'conf')}\n\n```yaml\n{path.read_text()}```\n" for path in files
    )


def _recipes() -> str:
    lines = []
    for path in sorted(ROOT.glob("conf/experiment/*.yaml")):
        recipe = yaml.safe_load(path.read_text())["recipe"]
        lines += [f"### {path.stem}", "", recipe["source"], ""]
        if published := {name: figures for name, figures in (recipe["published"] or {}).items() if figures}:
            columns = list({column: None for figures in published.values() for column in figures})
            lines += [f"| Published, per cent | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
            lines += [
                f"| `{name}` | {' | '.join(str(f.get(c, '')) for c in columns)} |"
                for name, f in published.items()
            ]
        lines += ["", f"Assumed: {recipe['assumed']}" if recipe["assumed"] else "", ""]
    return "\n".join(lines)


def _api() -> str:
    lines, module = [], None
    names = json.loads((ROOT / "tests/compatibility/interface.json").read_text())["python"]
    for name in (name for name in names if ":" not in name):
        if (parent := name.rpartition(".")[0]) != module:
            lines.append(f"## {(module := parent)}\n")
        members = [n.partition(":")[2] for n in names if n.startswith(f"{name}:") and names[n] is not None]
        lines.append(f"::: {name}\n    options:\n      members: {json.dumps(members or False)}\n")
    return "\n".join(lines)


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, content in (("configs", _configs), ("recipes", _recipes), ("api", _api)):
        if f"<!-- {marker} -->" in markdown:
            markdown = markdown.replace(f"<!-- {marker} -->", content())
    return markdown
