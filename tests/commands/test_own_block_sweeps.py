"""What a sweep over a block of the user's own says when something is missing."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, TINY

from lightning_modules.jobs.config.ablations import expand, variants
from lightning_modules.jobs.config.composing import first_job, load_config
from ra_blocks import InputError
from ra_blocks.core.folders import SweepFolder


def test_an_option_that_a_block_lacks_names_the_block():
    with pytest.raises(InputError, match=r"block 'basic'.*block_args\.kernel"):
        TINY.replace(block_args={"kernel": 3})


@pytest.mark.slow
def test_a_sweep_with_an_unregistered_block_is_refused_before_any_evaluation(ra, finished_run):
    for name in ("a", "b"):
        shutil.copytree(finished_run, f"sweep/{name}", ignore=shutil.ignore_patterns("evaluations"))
    SweepFolder(Path("sweep")).jobs.write_text(json.dumps({"format_version": 1, "jobs": ["a", "b"]}))
    result = Path("sweep/b/result.json")
    content = json.loads(result.read_text())
    content["context"]["model"]["spec"]["block"] = "unheard_of"
    result.write_text(json.dumps(content))
    ra("eval", "checkpoint=sweep", "suite=pgd", "samples=2", fails="imports=MODULE")
    assert not Path("sweep/a/evaluations").exists()


@pytest.mark.slow
def test_the_manuals_ablation_sets_the_default_block_beside_the_variants(monkeypatch):
    """Its command is in a `shell` block, so that test_manual.py does not train its jobs."""
    page = (ROOT / "docs/blocks.md").read_text()
    for name, content in re.findall(r"Save this as `([^`]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.syspath_prepend(".")
    typed = re.search(r"```shell\nra train -m --config-dir conf (.*)\n", page)[1].split()
    overrides = expand(typed, "conf", multirun=True)
    assert overrides[-1] == "variant=baseline,kernel3,kernel5"
    values = load_config("train", first_job(overrides), "conf")
    specs = variants(values["ablation"], TINY).values()
    assert [(spec.block, spec.block_args.get("kernel")) for spec in specs] == [
        ("basic", None),
        ("depthwise", 3),
        ("depthwise", 5),
    ]
