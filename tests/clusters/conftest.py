import pytest
from support import class_folders

from lightning_modules.methods import Method


@pytest.fixture
def steps(monkeypatch):
    """Lists the training steps that are made, and calls `steps.at[N]` once, in step N."""

    class Steps(list):
        at = {}  # noqa: RUF012

    made, training_step = Steps(), Method.training_step

    def step(self, *arguments):
        made.at.pop(self.global_step, lambda: None)()
        made.append(self.global_step)
        return training_step(self, *arguments)

    monkeypatch.setattr(Method, "training_step", step)
    return made


@pytest.fixture
def images(tmp_path):
    return class_folders(tmp_path / "images", count=34, size=(24, 24), suffix="jpg")
