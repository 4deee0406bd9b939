"""The tables of docs/benchmarks.md, from the JSON files."""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"

_METHODS = {"sat": "PGD-10", "trades": "TRADES", "fast_at": "Fast-AT"}
_NETWORKS = ("ra_wrn_micro", "ra_wrn28_10")


class _Row(NamedTuple):
    """One comparison: `key` names its results, and `describe` makes a cell of them."""

    work: str
    target: str
    key: str
    describe: Callable[[dict[str, Any]], str]
    gpu_target: str = ""


def _ratio(found: dict[str, float]) -> str:
    digits = 2 if found["median"] < 10 else 0
    return "{median:.{d}f}× ({low:.{d}f}–{high:.{d}f})".format(**found, d=digits)


def _speed(found: dict[str, Any]) -> str:
    return _ratio(found["ratios"]["plain"])


def _peers(found: dict[str, Any]) -> str:
    return "; ".join(f"{name} {_ratio(each)}" for name, each in found["ratios"].items() if name != "bare")


def _memory(found: dict[str, Any]) -> str:
    return "{0[work_mb]:,} / {1[work_mb]:,} MB; in all {0[peak_mb]:,} / {1[peak_mb]:,}".format(
        found["sides"]["ours"], found["sides"]["torchattacks"]
    )


def _to_accuracy(found: dict[str, Any], device: str) -> str:
    """A table of its own, with a row for each side."""
    lines = [
        f"| Library | Best recipe | Robust accuracy by updates | Updates to 30% | {device} seconds | Ratio |",
        "|---|---|---|--:|--:|---|",
    ]
    for name, side in found["sides"].items():
        runs = sorted((int(updates), score) for updates, score in side["runs"].items())
        cells = [name, "`{method}`, {optimizer} at {lr}".format(**side["recipe"])]
        cells.append("; ".join(f"{100 * score:.1f} at {updates:,}" for updates, score in runs))
        if side["updates"]:
            cells += [f"{side['updates']:,.0f}", f"{statistics.median(side['seconds']):.0f}"]
            cells.append(_ratio(found["ratios"][name]) if name in found["ratios"] else "")
        lines.append(f"| {' | '.join(cells if side['updates'] else [*cells, 'Not reached', '', ''])} |")
    return "\n".join(lines)


def _overhead(found: dict[str, Any]) -> str:
    bare = found["ratios"]["bare"]
    return "{:+.0%} ({:+.0%} to {:+.0%})".format(*(1 / bare[key] - 1 for key in ("median", "high", "low")))


def _attack(found: dict[str, Any]) -> str:
    ours, plain = (found["sides"][name]["standing"] for name in ("ours", "plain"))
    robust = f"{ours} / {plain} of {found['images']} images robust"
    return f"{_speed(found)}; {robust}, {found['parameters']:,} parameters"


def _compiled(found: dict[str, Any]) -> str:
    return f"{_speed(found)}, after {found['sides']['ours']['warm_up_seconds']:.0f} s"


def _parity(found: dict[str, Any]) -> str:
    paths = found["robust_accuracy"].items()
    return "; ".join(
        f"{name} {100 * statistics.fmean(v):.1f} ± {100 * statistics.stdev(v):.1f}%" for name, v in paths
    )


def _scaling(work: str, more: str) -> Callable[[dict[str, Any]], str]:
    def cell(found: dict[str, Any]) -> str:
        peaks = [found[work]["sides"][side]["peak_mb"] for side in (more, "base")]
        return f"time {found[work]['ratios'][more]['median']:.1f}×, memory {peaks[0] / peaks[1]:.2f}×"

    return cell


def _rows() -> list[_Row]:
    pairs = [(network, method, name) for network in _NETWORKS for method, name in _METHODS.items()]
    return [
        *(
            _Row(f"A step of {name}, `{n}`", "1.2×", f"train/{n}/{m}", _peers, "3×, 1.5× tuned")
            for n, m, name in pairs
        ),
        _Row("PGD-10 in bfloat16, against our float32", "", "bf16", _speed),
        _Row("PGD-10 with `speed.compile`, against without", "", "compile", _compiled),
        _Row(
            "`fast` against AutoAttack, PreActResNet-18 on 32 px digits",
            "",
            "evaluate/real/fast",
            _attack,
            "100×",
        ),
        _Row("Augmented CIFAR batches", "10×", "loader", _speed),
        *(
            _Row(f"{work}, on {name}", target, f"evaluate/{data}/{suite}", _attack, gpu_target)
            for suite, work, target, gpu_target in (
                ("fast", "`fast` against AutoAttack", "80×", "100×"),
                ("aa-compact", "`aa-compact` against AutoAttack's two APGD attacks", "1.2×", "2×"),
            )
            for data, name in (("cifar", "CIFAR-10"), ("digits", "8 px digits"))
        ),
        *(
            _Row(f"Overhead of a {name} step", "+10%", f"train/{_NETWORKS[0]}/{m}", _overhead)
            for m, name in _METHODS.items()
        ),
        *(
            _Row(f"Memory, ours / torchattacks: {name}, `{n}`", "no more", f"train/{n}/{m}", _memory)
            for n, m, name in pairs
        ),
        _Row("Robust accuracy on digits by training path, 3 seeds", "within noise", "parity", _parity),
        _Row(
            "Robust digits out of 360, by evaluation path",
            "within noise",
            "parity",
            lambda found: "; ".join(f"{name} {count}" for name, count in found["standing"].items()),
        ),
        *(
            _Row(f"Ten times the {more}, {doing}", "10× at most", "scaling", _scaling(work, more))
            for work, doing in (("train", "training"), ("evaluate", "evaluating"))
            for more in ("images", "steps")
        ),
        _Row(
            "`ra --help`", "0.5 s", "start", lambda found: f"{statistics.median(found['help_seconds']):.2f} s"
        ),
        _Row(
            "`import ra_blocks` after timm",
            "0.3 s",
            "start",
            lambda found: f"{statistics.median(found['import_seconds']):.2f} s",
        ),
        _Row(
            "PreActResNet-18, Fast-AT recipe, CIFAR-10",
            "Published: 83.3% clean, 43.2% AutoAttack",
            "recipe",
            lambda found: (
                "{clean_accuracy:.1%} clean, {pgd20_accuracy:.1%} PGD-20, {fast_accuracy:.1%} fast".format(
                    **found
                )
            ),
        ),
    ]


def markdown(results: Path = RESULTS) -> str:
    """A column for each device that has results, and a row for each comparison that one of them has."""
    files = {name: results / f"{device}.json" for name, device in (("CPU", "cpu"), ("GPU", "cuda"))}
    measured = {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}
    measured = {name: content for name, content in measured.items() if content["comparisons"]}
    lines = [f"| {' | '.join(['Work', 'Target', *measured])} |", "|---" * (2 + len(measured)) + "|"]
    for row in _rows():
        found = {name: content["comparisons"].get(row.key) for name, content in measured.items()}
        if any(found.values()):
            targets = [row.target, f"GPU {row.gpu_target}" if row.gpu_target and found.get("GPU") else ""]
            cells = [row.describe(each) if each else "" for each in found.values()]
            lines.append(f"| {' | '.join([row.work, '; '.join(filter(None, targets)), *cells])} |")
    for name, content in measured.items():
        versions = ", ".join(f"{package} {version}" for package, version in content["versions"].items())
        lines.append(f"\n{name}: {content['hardware']}; {versions}.")
    lines.append("\n### The race to 30%")
    for name, content in measured.items():
        if "accuracy" in content["comparisons"]:
            lines += ["", _to_accuracy(content["comparisons"]["accuracy"], name)]
    return "\n".join(lines)


def rewritten_page() -> str:
    return re.sub(
        r"(?s)(?<=<!-- measured -->\n).*(?=<!-- end -->)", lambda _: f"\n{markdown()}\n\n", PAGE.read_text()
    )
