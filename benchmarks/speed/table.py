"""The tables of docs/speed.md, from the JSON files."""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "speed.md"

_METHODS = {"sat": "PGD-10", "trades": "TRADES", "fast_at": "Fast-AT"}
_NETWORKS = {"ra_wrn_tiny": "1.3×", "ra_wrn_small": "1.3×", "ra_wrn28_10": "1×"}


def _ratio(found: dict[str, float]) -> str:
    digits = 2 if found["median"] < 10 else 0
    return "{median:.{d}f}× ({low:.{d}f}–{high:.{d}f})".format(**found, d=digits)


def _speed(found: dict[str, Any]) -> str:
    ratios = found["ratios"]
    return _ratio(ratios["plain"]) + (f"; {_ratio(ratios['tuned'])} tuned" if "tuned" in ratios else "")


def _memory(found: dict[str, Any]) -> str:
    return "{0[work_mb]:,} / {1[work_mb]:,} MB; in all {0[peak_mb]:,} / {1[peak_mb]:,}".format(
        found["sides"]["ours"], found["sides"]["plain"]
    )


def _overhead(found: dict[str, Any]) -> str:
    bare = found["ratios"]["bare"]
    return "{:+.0%} ({:+.0%} to {:+.0%})".format(*(1 / bare[key] - 1 for key in ("median", "high", "low")))


def _attack(found: dict[str, Any]) -> str:
    ours, plain = (found["sides"][name]["standing"] for name in ("ours", "plain"))
    return (
        f"{_speed(found)}; {ours} / {plain} of {found['images']} standing, {found['parameters']:,} parameters"
    )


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


def _rows() -> list[tuple[str, str, str, Callable[[dict[str, Any]], str]]]:
    pairs = [(network, method, name) for network in _NETWORKS for method, name in _METHODS.items()]
    return [
        *(
            (f"{name}, `{n}`", f"{_NETWORKS[n]}; GPU 3×, 1.5× tuned", f"train/{n}/{m}", _speed)
            for n, m, name in pairs
        ),
        *(
            (
                f"{name}, `ra_wrn_small`, with `speed.compile`",
                "1.3×; GPU 3×, 1.5× tuned",
                f"compile/{m}",
                _compiled,
            )
            for m, name in _METHODS.items()
        ),
        ("PGD-10, `ra_wrn_small`, our bf16 against our float32", "", "bf16", _speed),
        (
            "`fast` against AutoAttack, PreActResNet-18 on 32 px digits",
            "GPU 100×",
            "evaluate/real/fast",
            _attack,
        ),
        ("Augmented CIFAR batches", "10×", "loader", _speed),
        *(
            (f"{work}, on {name}", target, f"evaluate/{data}/{suite}", _attack)
            for suite, work, target in (
                ("fast", "`fast` against AutoAttack", "80×; GPU 100×"),
                ("aa-compact", "`aa-compact` against the same two attacks", "1.2×; GPU 2×"),
            )
            for data, name in (("cifar", "CIFAR-10"), ("digits", "8 px digits"))
        ),
        *(
            (f"A {name} step over its bare passes", "+10%", f"train/ra_wrn_tiny/{m}", _overhead)
            for m, name in _METHODS.items()
        ),
        *(
            (f"Memory, ours / plain: {name}, `{n}`", "no more", f"train/{n}/{m}", _memory)
            for n, m, name in pairs
        ),
        ("Robust accuracy on digits by training path, 3 seeds", "within noise", "parity", _parity),
        (
            "Digits standing of 360, by evaluation path",
            "within noise",
            "parity",
            lambda found: "; ".join(f"{name} {count}" for name, count in found["standing"].items()),
        ),
        *(
            (f"Ten times the {more}, {doing}", "10× at most", "scaling", _scaling(work, more))
            for work, doing in (("train", "training"), ("evaluate", "evaluating"))
            for more in ("images", "steps")
        ),
        ("`ra --help`", "0.5 s", "start", lambda found: f"{statistics.median(found['help_seconds']):.2f} s"),
        (
            "`import ra_blocks` after timm",
            "0.3 s",
            "start",
            lambda found: f"{statistics.median(found['import_seconds']):.2f} s",
        ),
        (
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


def markdown() -> str:
    files = {name: RESULTS / f"{device}.json" for name, device in (("CPU", "cpu"), ("GPU", "cuda"))}
    measured = {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}
    lines = ["| Work | Target | CPU | GPU |", "|---|---|---|---|"]
    for work, target, key, describe in _rows():
        found = [measured.get(name, {}).get("comparisons", {}).get(key) for name in files]
        lines.append(
            f"| {work} | {target} | {' | '.join(describe(f) if f else 'not measured' for f in found)} |"
        )
    for name, content in measured.items():
        versions = ", ".join(f"{package} {version}" for package, version in content["versions"].items())
        lines.append(f"\n{name}: {content['hardware']}; {versions}.")
    return "\n".join(lines)


def rewritten_page() -> str:
    return re.sub(
        r"(?s)(?<=<!-- measured -->\n).*(?=<!-- end -->)", lambda _: f"\n{markdown()}\n\n", PAGE.read_text()
    )
