"""The examples of the README and the manual."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT, class_folders

from lightning_modules.cli import _parse
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.records.keys import flatten

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
TASKS = re.split(r"^## ", (ROOT / "docs/tasks.md").read_text(), flags=re.MULTILINE)[1:]
SHORTER = {"train": ["trainer.max_epochs=1", "eval.samples=10"], "eval": ["samples=2"]}
SHORTER["search"] = SHORTER["train"]


def blocks(text):
    """Each block's file name where it is to be saved, its language, and its content."""
    return re.findall(r"(?:Save this as `([^`]+)`:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL)


def commands(script):
    lines = script.replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ra ") and "$" not in line
    ]


def follow(text, run_command):
    names = {}
    for name, language, content in blocks(text):
        if name:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)
        elif language == "python":
            exec(content, names)
        elif language == "sh":
            for command in commands(content):
                run_command(command)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS, ids=lambda task: task[0])
def test_a_task(ra, task, monkeypatch):
    """Its commands run as written, but for fewer epochs and images, and one job of the sweep."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    class_folders(Path("photos"), size=(70, 90), suffix="jpg")

    def run(command):
        command = [word.partition(",")[0] if "-m" in command else word for word in command]
        assert "Left out" not in ra(*command, *SHORTER.get(command[0], [])).out

    try:
        follow(task, run)
    finally:
        ACTIVATIONS.pop("mish", None)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/tasks.md"])
def test_a_page(ra, page, finished_run):
    """Python runs. Commands name folders such as DIR, so their values need only reach the config."""

    def compose(command):
        if command[0] in ("train", "eval", "search"):
            words = [f"checkpoint={finished_run}" if w.startswith("checkpoint=") else w for w in command]
            config = flatten(yaml.safe_load(ra(*words, "--cfg").out))
            assert "output_dir" in config
            for key, _, typed in (word.lstrip("+").partition("=") for word in words):
                if key in config and "," not in typed:
                    assert config[key] in (typed, [typed], yaml.safe_load(typed)), key
        else:
            assert _parse(command).overrides

    follow(text := (ROOT / page).read_text(), compose)
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []
