"""Checksums of the user's own code, so that no result is shown for code that has changed since."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from lightning_modules.runtime.console import is_users_file
from ra_blocks.core.files import read_bytes


def checksums(names: Iterable[str], script: Path | None = None) -> dict[str, str]:
    """One for each module of the user's that `names` lie in, or that those or `script` import at any depth.

    It follows the text of the imports, since `sys.modules` also holds whatever else the process has run.
    Comments and layout do not count.

    Args:
        names: Dotted names of modules, or of things in them.
    """
    found: dict[str, str] = {}
    waiting = [module for name in names for module in _modules_along(name)]
    waiting += [(script.stem, script)] if script else []
    while waiting:
        name, file = waiting.pop()
        if name in found:
            continue
        try:
            tree = ast.parse(read_bytes(file))
        except SyntaxError:  # It can only be in an import that is never reached.
            continue
        # A script goes by a fixed name, so that it can be moved.
        found["model.file" if file == script else name] = hashlib.sha256(
            ast.unparse(tree).encode()
        ).hexdigest()[:12]
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        waiting += [
            module
            for each in _imported(tree, package)
            for module in _modules_along(each)
            if module[1] != script
        ]
    return dict(sorted(found.items()))


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else None
            yield from (".".join(filter(None, [above, node.module, alias.name])) for alias in node.names)


def _modules_along(dotted: str) -> Iterator[tuple[str, Path]]:
    """The packages and the module that importing it would run, if they are the user's. None is run here."""
    parts, folders = dotted.split("."), None
    for count in range(1, len(parts) + 1):
        name = ".".join(parts[:count])
        spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(
            parts[count - 1], folders
        )
        if spec is None or (spec.origin and not is_users_file(name, spec.origin)):
            return
        if spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            yield name, Path(spec.origin)
        if not (folders := list(spec.submodule_search_locations or ())):
            return
