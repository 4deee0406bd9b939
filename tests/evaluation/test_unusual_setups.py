"""Evaluation and export where memory runs out, or where the user's parts and files are unusual."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from ra_blocks import InputError, Result, Suite, evaluate, export_model, load_model
from ra_blocks.attacks import FGSM


def _linear():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), torch.rand(6, 1, 4, 4)
    return model, images, model(images).argmax(1)


class _Hungry(nn.Module):
    """Asks for more memory than any machine has: always, or only when it must give a gradient."""

    def __init__(self, model, always):
        super().__init__()
        self.model, self.always = model, always

    def forward(self, images):
        if self.always or images.requires_grad:
            torch.empty(2**60)
        return self.model(images)


@pytest.mark.parametrize("always", [True, False])
def test_a_failed_allocation_on_a_cpu_is_not_blamed_on_the_model(always):
    model, images, labels = _linear()
    with pytest.raises(RuntimeError, match="allocate memory"):
        evaluate(_Hungry(model, always), images, labels, eps=0.1, suite="pgd", checks="none")


def test_images_too_small_for_the_square_attack_still_get_a_black_box_probe():
    model, images, labels = _linear()
    result = evaluate(model, images, labels, eps=0.5, suite=Suite())  # It has no attack, so none is broken.
    assert result.robust_accuracy == 1 and [doubt[:9] for doubt in result.doubts] == ["Black box"]


def test_an_export_passes_over_other_json_among_the_evaluations(finished_run):
    run = Path(shutil.copytree(finished_run, "run"))
    (run / "evaluations").mkdir(exist_ok=True)
    (run / "evaluations/notes.json").write_text('{"to do": "autoattack"}')
    assert export_model(run, "exported")[0].to_dict() == Result.load(run / "result.json").to_dict()


def test_results_for_the_file_of_a_custom_network_are_refused_with_a_remedy_that_works():
    model, images, labels = _linear()
    result = evaluate(model, images, labels, eps=0.1, suite=FGSM(0.1), checks="none")
    export_model(model, "first")
    with pytest.raises(InputError, match="into=network"):
        export_model("first", "second", results=[result])
    assert export_model(load_model("first", into=_linear()[0]), "second", results=[result]) == [result]
