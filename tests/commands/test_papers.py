"""The manual's page of the papers' tables and figures. test_ablations.py trains its named sweeps."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from configs import jobs_of
from matplotlib.figure import Figure
from support import PAPERS, ROOT, missing_files

from lightning_modules.jobs.compose import load_config
from ra_blocks import Result
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.search import write_synthetic_table


def commands(start):
    """Each command that begins so, as its words after `ra`, with its row."""
    return {text[3:]: row for row in PAPERS for text in re.findall(rf"`(ra {start}[^`]*)`", row)}


def only(start, **places):
    ((text, row),) = commands(start).items()
    for name, place in places.items():
        text = text.replace(name, shlex.quote(str(place)))
    return shlex.split(text), row


def draw_roughly(figure, file, *, format, **options):
    """In place of `savefig`: every artist is drawn once, without the layout that takes most of the time."""
    if format == "png":
        figure.set_layout_engine("none")
        figure.draw_without_rendering()


def test_every_item_has_a_command_or_a_reason():
    cells = [row.split(" | ") for row in PAPERS if re.match(r"\| \w+ \w+ \|", row)]
    assert [item[2:] for item, *_ in cells] == [
        *(f"Figure {number}" for number in (1, "2a", "2b", 3)),
        *(f"Table {number}" for number in range(1, 11)),
        *(f"Figure {number}" for number in range(8, 23)),
        *(f"Table {number}" for number in range(3, 7)),
    ]
    assert all(re.match(r"`ra |None: \w|The (two )?sweeps? of ", cell[2]) for cell in cells)


@pytest.mark.parametrize("command", commands("train -m experiment"))
def test_each_job_of_a_recipe_has_published_figures(command):
    words = shlex.split(command)[2:]
    recipes, models = (word.partition("=")[2].split(",") for word in words)
    assert len(jobs_of(*words)) == len(recipes) * len(models)
    for recipe in recipes:
        published = load_config("train", [f"experiment={recipe}"])["recipe"]["published"]
        assert all(published[model]["clean"] > 50 for model in models)


def test_the_named_sweeps_exist():
    named = {command.partition("=")[2] for command in commands("train -m ablation")}
    assert named and named <= {path.stem for path in ROOT.glob("conf/ablation/*.yaml")}


def test_table_10(ra):
    out = ra(*only("design")[0]).out
    assert "5, 8, 13, 1" in out and "36, 72, 140, 270" in out and "8.99" in out


def test_the_figures_of_a_table(ra, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", draw_roughly)
    write_synthetic_table("whole.jsonl", epochs=2, corruptions=True)
    Path("part.jsonl").write_text("".join(Path("whole.jsonl").read_text().splitlines(keepends=True)[::31]))
    ra(*only("report", TABLE="part.jsonl")[0], "output_dir=report")
    rows = [row for row in PAPERS if "ra report TABLE" in row]
    assert len(rows) == 11 and [name for row in rows for name in missing_files(row, "report")] == []


def test_table_6_gives_the_authors_option_to_local_search_alone(ra, small_table_file):
    command = [w.replace("=400", "=2") for w in only("search", TABLE=small_table_file)[0]]
    ra(*command, "queries=12", "+options.epochs=1", "output_dir=s")
    runs = json.loads(Path("s/search.json").read_text())["runs"]
    assert [run["algorithm"] for run in runs[::2]] == ["random", "local", "evolution", "bananas"]
    assert Path("s/benchmark.csv").is_file()
    ra(*command, "+options.acept=better", fails="no option 'acept'")


def test_figure_18(ra, finished_run, digits):
    np.save("labels.npy", digits.test.labels.repeat(5))
    for name in ALL_TYPES:
        np.save(f"{name}.npy", digits.test.take(torch.arange(360).repeat(5)).permute(0, 2, 3, 1))
    command, row = only("eval checkpoint=RUN suite=corruptions", RUN=finished_run, DIR=Path.cwd())
    ra(*command, "samples=5", "output_dir=out")
    ra("report", "out", "output_dir=report")
    assert missing_files(row, "report") == []


def test_table_5(ra, finished_run):
    """At this budget the first stage breaks both images, which spares Square its 5,000 queries."""
    command, _ = only("eval checkpoint=RUN suite=autoattack", RUN=finished_run)
    ra(*command, "samples=2", "eps=0.5", "output_dir=out")
    stages = Result.load("out/result.json").attacks
    assert [stage["name"] for stage in stages] == ["apgd-ce", "apgd-t", "fab-t", "square"]
