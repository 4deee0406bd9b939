"""Bad input is one line. A mistake in the user's code, or in ours, keeps its traceback."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from processes import RA, run_process
from support import QUICK

from lightning_modules.cli import main
from ra_blocks import InputError, load_model

FAULTY = """import lightning, torch
from lightning_modules import SAT

def fail():
    raise {error}("their own words")

class InConstructor(SAT):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        fail()

class InLoss(SAT):
    def loss(self, *arguments):
        return fail() if self.global_rank == self.trainer.world_size - 1 else super().loss(*arguments)

class InHook(lightning.Callback):
    def on_train_start(self, *arguments):
        fail()

class Network(torch.nn.Linear):
    def forward(self, images):
        fail()

def build():
    return Network(1, 1)

def read(size):
    fail()
"""

PLACES = {
    "import": ["imports=at_import"],
    "target's import": ["method._target_=at_import.Method"],
    "constructor": ["method._target_=faulty.InConstructor"],
    "loss": ["method._target_=faulty.InLoss"],
    "callback": ["+callbacks.mine._target_=faulty.InHook"],
    "network": ["model=python", "model.file=faulty.py"],
    "reader": ["data._target_=faulty.read"],
}


@pytest.fixture
def write_faulty(monkeypatch):
    def write(error):
        Path("faulty.py").write_text(FAULTY.format(error=error))
        Path("at_import.py").write_text("import faulty\nfaulty.fail()")

    monkeypatch.setattr(sys, "path", sys.path[:])
    yield write
    sys.modules.pop("faulty", None)


@pytest.mark.parametrize(
    "error", ["ValueError", "TypeError", "RuntimeError", "OSError", "ModuleNotFoundError"]
)
@pytest.mark.parametrize("place", PLACES)
def test_an_error_in_the_users_code_shows_their_line(capsys, write_faulty, place, error):
    write_faulty(error)
    assert main(["train", *QUICK[2:], "method.steps=1", *PLACES[place]]) == 1
    assert 'faulty.py", line 5, in fail' in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_so_it_does_from_the_second_of_two_processes(tmp_path, write_faulty, flags):
    write_faulty("ValueError")
    settings = [*QUICK, *PLACES["loss"], "trainer.devices=2", "trainer.accelerator=cpu", "output_dir=run"]
    done = run_process(RA, "train", *flags, *settings, cwd=tmp_path, check=False)
    assert done.returncode == 1 and 'faulty.py", line 5, in fail' in done.stderr
    assert "their own words" in next(tmp_path.rglob("failure.json")).read_text()


def test_bad_input_is_one_line_from_two_processes(tmp_path):
    settings = [*QUICK, "optimizer.lr=1e30", "trainer.devices=2", "trainer.accelerator=cpu"]
    (line,) = run_process(RA, "train", *settings, cwd=tmp_path, check=False).stderr.splitlines()
    assert "Lower optimizer.lr" in line


def test_a_value_error_of_our_own_is_not_taken_for_bad_input(capsys, monkeypatch):
    monkeypatch.setattr("lightning_modules.jobs.train._announce", lambda job: int("a bug"))
    assert main(["train", *QUICK]) == 1 and "Traceback" in capsys.readouterr().err


def test_a_missing_file_is_both_kinds_of_error():
    with pytest.raises(FileNotFoundError) as error:
        load_model("nowhere")
    assert isinstance(error.value, InputError) and isinstance(error.value, ValueError)


def test_lightnings_warnings_reach_the_user(ra):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ra("train", *QUICK, "method=natural", "trainer.deterministic=true", "+trainer.benchmark=true")
    torch.use_deterministic_algorithms(False)
    assert any("benchmark=True" in str(warning.message) for warning in caught)
