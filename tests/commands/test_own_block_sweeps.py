"""What a sweep over a block of the user's own says when something is missing."""

import json
import shutil
from pathlib import Path

import pytest
from support import TINY

from ra_blocks import InputError
from ra_blocks.records.folders import SweepFolder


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
