import os
import runpy
from pathlib import Path

import pytest
import torch
from support import (
    QUICK,
    class_folders,
    write_files,
)

from lightning_modules.jobs.networks import PythonModel
from ra_blocks import NetworkSpec, load_model

EXPERIMENT = "# @package _global_\n\neps: 0.25\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (EXPERIMENT.replace("\n", "\r\n").encode(), None),
        (EXPERIMENT.encode("utf-8-sig"), "byte-order mark"),
        (EXPERIMENT.encode("utf-16"), "Save it as plain UTF-8"),
        (f"{EXPERIMENT}# é".encode("latin-1"), "not UTF-8"),
        (f"\n{EXPERIMENT}".encode(), None),
        (f"# My first run\n{EXPERIMENT}".encode(), "Make it the first line"),
        (f"---\n{EXPERIMENT}".encode(), "Make it the first line"),
        (b"eps: 0.25", "needs `# @package _global_`"),
        (EXPERIMENT.replace("eps", "epss").encode(), "Did you mean 'eps'"),
    ],
)
def test_config_files_as_people_save_them(ra, data, message):
    write_files(Path("my conf, é=1"), {"experiment/mine.yaml": data})
    out = ra(
        "train",
        "--config-dir",
        "my conf, é=1",
        "experiment=mine",
        *([] if message else ["--cfg"]),
        fails=message,
    ).out
    assert message or "\neps: 0.25\n" in out


def test_awkward_paths_through_every_command(unsaved_figures, ra):
    top = Path("é, a=b $x")
    class_folders(top / "data")
    settings = [s for s in QUICK if not s.startswith(("data.", "model."))] + [
        "data=folder",
        f"data.root={top}/data",
    ]
    (top / "space.yaml").write_text("choices: {stages: [1], width1: [2, 4]}")
    ra("search", *settings, f"space={top}/space.yaml", "queries=1", f"output_dir={top}/search")
    ra(
        "train",
        "-m",
        *settings,
        "model=spec",
        f"model.path={top}/search/best.json",
        "seed=0,1",
        f"output_dir={top}/sweep",
    )
    ra("export", f"checkpoint={top}/sweep/seed=1", f"output_dir={top}/export")
    assert "Left out" not in ra("report", top / "sweep/seed=0", top / "sweep", f"output_dir={top}/report").out
    assert load_model(top / "export").spec.depths == (1,) and (top / "report/index.html").exists()


def test_a_config_that_a_built_in_one_would_hide(ra):
    write_files(Path("mine"), {"experiment/digits_laptop.yaml": EXPERIMENT.encode()})
    ra("train", "--config-dir", "mine", "experiment=digits_laptop", fails="name of a built-in config")


def test_an_experiments_fields_do_not_reshape_the_trials_of_a_search(ra):
    text = "# @package _global_\nmodel: {depths: [1, 1], widths: [8, 8], activation: gelu}"
    write_files(Path(), {"mine/experiment/e.yaml": text.encode(), "s.yaml": b"choices: {width2: [12]}"})
    out = ra("search", "-cd", "mine", "experiment=e", *QUICK[2:], "space=s.yaml", "output_dir=s").out
    trained = load_model("s/trials/001").spec
    assert (trained.widths, trained.activation) == ((8, 12), "gelu") and trained == NetworkSpec.load(
        "s/best.json"
    )
    assert "model.widths=inherit" in out


WRAPPER = """from torch import nn
class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Flatten(), nn.Linear(%s))
    def forward(self, x):
        return self.model(x)
def build():
    return Wrapper()
"""


def test_a_model_file_of_your_own(ra):
    model = ["model=python", "model.file=net.py"]
    Path("net.py").write_text(WRAPPER % "192, 2")
    os.utime("net.py", (0, 0))
    torch.save(runpy.run_path("net.py")["build"]().state_dict(), "w.pt")
    class_folders(Path("photos"), splits=[""])
    out = ra(
        "eval", *model, "checkpoint=w.pt", "data=folder", "data.root=photos", "eps=0.01", "suite=pgd"
    ).out
    assert "12 test images" in out

    Path("net.py").write_text(WRAPPER % "64, 10")
    os.utime("net.py", (0, 0))  # Python's cache of bytecode would take it for the same file.
    ra("train", *QUICK[2:], *model, "output_dir=run")
    Path("net.py").write_text(WRAPPER % "64, 10, bias=False")
    ra("train", *QUICK[2:], *model, "output_dir=run", fails="found.network.file_sha256")
    Path("net.py").write_text(WRAPPER % "64")
    with pytest.raises(TypeError, match="out_features"):  # Their own mistake, with their own traceback.
        PythonModel(file="net.py").build()


def test_an_experiment_can_leave_a_key_to_the_command(ra):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\nbudget: ???\neps: ${budget}\noutput_dir: mine"
    )
    command = ["train", "-m", "--config-dir", "conf", "experiment=mine", "method=natural", *QUICK]
    ra(*command, fails="budget")
    ra(*command, "budget=0.01,0.02")
    assert len(list(Path("mine").glob("*/result.json"))) == 2
