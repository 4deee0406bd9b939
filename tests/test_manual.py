"""The examples of the README and the manual."""

import re
import shlex
import sys
from pathlib import Path

import nbformat
import pytest
import yaml
from nbclient import NotebookClient
from support import ROOT, class_folders

from lightning_modules.cli import parse_arguments
from ra_blocks import Result, evaluate
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.records.configs import flatten

PAGES = ["README.md", "CHANGELOG.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
TASKS = re.split(r"^## ", (ROOT / "docs/quickstart.md").read_text(), flags=re.MULTILINE)[1:]
EXTENDING = re.split(r"^## ", (ROOT / "docs/extending.md").read_text(), flags=re.MULTILINE)[1:]
OWN_BLOCK, OWN_METHOD = EXTENDING[:2]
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
    return names


@pytest.mark.parametrize("task", [*TASKS, OWN_METHOD], ids=lambda task: task.partition("\n")[0])
def test_a_task(unsaved_figures, ra, task, monkeypatch):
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


@pytest.mark.parametrize("page", PAGES)
def test_a_page(unsaved_figures, ra, page, finished_run):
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
            assert parse_arguments(command).overrides

    text = examples = (ROOT / page).read_text()
    for section in (*TASKS, OWN_BLOCK, OWN_METHOD):  # These have tests of their own.
        examples = examples.replace(section, "")
    names = follow(examples, compose)
    if page == "README.md":  # Its example evaluates the shipped digits network, whose card has the figures.
        card = (ROOT / "ra_blocks/pretrained/ra_wrn_tiny.digits/README.md").read_text()
        clean, robust = (float(figure) / 100 for figure in re.findall(r"\| (\d+\.\d+)%", card)[:2])
        assert names["result"].clean_accuracy == pytest.approx(clean, abs=0.001)
        assert names["result"].robust_accuracy == pytest.approx(robust, abs=0.01)
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []


def test_a_depthwise_block_reaches_a_report_at_one_budget(unsaved_figures, ra, monkeypatch):
    monkeypatch.syspath_prepend(".")

    def run(command):
        ra(*(word.replace("seed=0,1,2", "seed=0") for word in command), *SHORTER.get(command[0], []))

    follow(OWN_BLOCK, run)
    models = [Result.load(path).context["model"] for path in sorted(Path("kernels").glob("*/result.json"))]
    assert [model["spec"]["block_args"]["kernel"] for model in models] == [3, 5, 7]
    assert [model["params"] for model in models] == pytest.approx([30e3] * 3, rel=0.03)
    assert Path("kernels/report/index.html").is_file()


def test_five_lines_make_a_plain_classifier_robust():
    """Without its marked lines, the page's script is the plain classifier."""
    script = blocks((ROOT / "docs/lightning.md").read_text())[0][2]
    plain = "\n".join(line for line in script.splitlines() if not line.endswith("# Added."))
    assert len(script.splitlines()) - len(plain.splitlines()) == 5
    assert "ra_blocks" not in plain and "lightning_modules" not in plain

    def run(source):
        exec(source, names := {})
        trainer = names["trainer"]
        result = evaluate(trainer.lightning_module, names["val_loader"], eps=0.1, mean=[0.3], std=[0.4])
        return result.robust_accuracy, trainer.callback_metrics

    (before, _), (after, logged) = run(plain), run(script)
    assert after > before + 0.1 and after <= logged["val_robust_accuracy"] < after + 0.05


@pytest.mark.extended
def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "docs/compare.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(line.startswith(("!", "%")) for cell in code for line in cell.source.splitlines())
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    trained, curve, comparison = (cell.outputs[-1].data["text/html"] for cell in code[1:4])
    assert "robust (fast)" in trained and "at eps 0.2" in curve
    assert "<table" in comparison and "fast_at" in comparison and "by more than the noise" in comparison
    assert (tmp_path / "runs/report/index.html").is_file()
