"""MkDocs hooks that fill the reference pages from the package, so that they cannot fall behind it."""

import importlib
import inspect
import json
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parent.parent

PUBLIC_MODULES = (
    "ra_blocks",
    *(f"ra_blocks.{name}" for name in ("layers", "attacks", "search", "report")),
    "lightning_modules",
    *(f"lightning_modules.{name}" for name in ("methods", "data", "callbacks", "metrics")),
)
INTERNAL_MEMBERS = {
    **dict.fromkeys(("Normalize", "RaNet"), "init_non_persistent_buffers"),
    **dict.fromkeys(("APGD", "FGSM", "PGD", "Fast", "TorchAttack"), "makes_own_batches averages_draws"),
    "Attack": "makes_own_batches on_checked",
    "SqueezeExcite": "gate",
    "Suite": "run metrics",
    "Space": "only listed",
    "Table": "row usual_objective",
    "Report": "sections",
    "Method": "training_network train_through for_evaluation running_mean warmup_in",
    "SAT": "has_foreign_attack",
    "Optimizer": "build",
    "GeneratedPool": "check take",
    "ImageData": "fingerprints check_batches",
    "Split": "store_rows take fits_in_memory in_memory on sampled fingerprint checksum",
    "Splits": "present with_validation",
    "Speed": "check",
}
"""By class: what other modules of ours call, and users are not promised."""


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


def public_objects() -> dict[str, Any]:
    """The public interface by name: what each package lists in `__all__`."""
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return {
        f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__
    }


def public_members(value: Any) -> list[str]:
    """A class's own fields and methods, without the hooks that it has from another library."""
    if not inspect.isclass(value):
        return []
    foreign = [base for base in value.__mro__ if not base.__module__.startswith(PUBLIC_MODULES)]
    names = dict.fromkeys([*getattr(value, "__dataclass_fields__", ()), *vars(value)])
    return [
        name
        for name in names
        if not name.startswith("_")
        and name not in INTERNAL_MEMBERS.get(value.__name__, "").split()
        and not any(hasattr(base, name) for base in foreign)
    ]


def _api() -> str:
    lines, module, shown = [], None, set()
    for name, value in public_objects().items():
        if (parent := name.rpartition(".")[0]) != module:
            lines.append(f"## {(module := parent)}\n")
        members = value not in shown and public_members(value)
        lines.append(f"::: {name}\n    options:\n      members: {json.dumps(members or False)}\n")
        shown.add(value)
    return "\n".join(lines)


def on_files(files: Any, config: Any) -> Any:
    """The README is the manual's first page, and the changelog its last."""
    from mkdocs.structure.files import File

    for page, source in (("index.md", "README.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        files.append(
            File.generated(config, page, content=(ROOT / source).read_text().replace("](docs/", "]("))
        )
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, content in (("configs", _configs), ("recipes", _recipes), ("api", _api)):
        if f"<!-- {marker} -->" in markdown:
            markdown = markdown.replace(f"<!-- {marker} -->", content())
    return markdown
