import numpy as np
import pytest
import torch
import torchattacks
from PIL import Image
from support import Then, linear_model, random_images

from ra_blocks import InputError, Result, evaluate
from ra_blocks.attacks import APGD, FGSM, PGD, Fast
from ra_blocks.evaluation.result import protocol_of

LEFT = torch.arange(8).expand(8, 8) < 4


@pytest.fixture
def batch(digit_batch):
    return tuple(tensor[:80] for tensor in digit_batch)


@pytest.mark.parametrize("head", [lambda z: z, lambda z: (10 * z).softmax(1)])
def test_a_target_for_each_image_is_reached_as_often_as_by_torchattacks(trained, batch, head):
    images, labels = batch
    targets, reference = (labels + 3) % 10, torchattacks.PGD(trained, eps=0.25, alpha=0.01, steps=100)
    reference.set_mode_targeted_by_label(quiet=True)
    reached = (trained(reference(images, targets)).argmax(1) == targets).sum()
    result = evaluate(Then(trained, head), *batch, eps=0.25, target=targets, adversarial_dir="a")
    saved = torch.load("a/00000.pt")
    assert 10 < reached <= (~result.robust).sum() < 80 and result.passes < 200 * 80
    assert torch.equal(trained(saved["images"]).argmax(1) == targets, ~result.robust)
    assert torch.equal(saved["predictions"] == targets, ~result.robust)
    assert torch.equal(result.clean, trained(images).argmax(1) == labels)


@pytest.mark.parametrize("kind", [FGSM, PGD, APGD, Fast])
def test_an_attack_takes_its_target_and_mask_when_it_is_made_or_called(trained, batch, kind):
    images, labels = batch
    for attacked in (
        kind(0.9, target=3, mask=LEFT)(trained, *batch),
        kind(0.9)(trained, *batch, target=3, mask=LEFT),
    ):
        assert torch.equal(attacked[..., 4:], images[..., 4:])
        assert (trained(attacked).argmax(1)[labels != 3] == 3).float().mean() > (0.3 if kind is FGSM else 0.7)


@pytest.mark.parametrize("suite", ["fast", "curve", "pgd", "aa-compact"])
def test_a_patch_for_each_image_breaks_what_it_can_on_a_linear_model(suite):
    model, images = linear_model(64, 2), random_images(24, 1, 8, 8)
    labels, masks = model(images).argmax(1), torch.zeros(24, 1, 8, 8)
    for row in range(24):
        masks[row, 0, row % 3, : 1 + row % 2 * 5] = 1
    pull = (model[1].weight[1 - labels] - model[1].weight[labels]).view_as(images)
    stands = model(torch.where(masks > 0, (pull > 0).float(), images)).argmax(1) == labels
    result = evaluate(model, images, labels, eps=1, mask=masks, suite=suite)
    assert torch.equal(result.robust, stands) and 0 < stands.sum() < 24 and not result.is_suspect


def test_a_target_or_mask_is_another_protocol_and_goes_with_its_image(trained, batch):
    options = {"eps": 0.3, "suite": "pgd", "samples": 20, "checks": "none"}
    aims = [{}, {"target": 1}, {"target": 2}, {"target": batch[1]}, {"mask": LEFT}]
    results = [evaluate(trained, *batch, **options, **aim) for aim in aims]
    assert len(set(map(protocol_of, results))) == 5 and "to class 2" in repr(results[2])
    assert not (results[3].robust & results[3].clean).any()  # They are at their targets already.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 10}, "none of the model's 10 classes"),
        ({"target": [1, 2]}, "one for each of the 80"),
        ({"target": "cat"}, "made of numbers"),
        ({"mask": torch.ones(3, 3)}, "does not fit"),
        ({"mask": 0.5 * LEFT}, "must be 1 where"),
        ({"target": 1, "suite": "autoattack"}, "takes no target"),
        ({"mask": LEFT, "suite": "torchattacks"}, "change the whole image"),
        ({"suite": PGD(0.1, target=1)}, "to evaluate, and not to the attacks"),
    ],
)
def test_what_cannot_be_aimed_is_refused(trained, batch, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(trained, *batch, eps=0.1, **options)


def test_the_command_takes_a_classs_name_and_a_picture(ra, finished_run):
    Image.fromarray(LEFT.numpy()).save("mask.png")
    command = ["eval", f"checkpoint={finished_run}", "samples=20", "eps=1", "mask=mask.png", "output_dir=out"]
    assert "to class 7 in a mask" in ra(*command, "target='7'", "save_adversarial=png").out
    result, rows = (
        Result.load("out/result.json"),
        np.loadtxt("out/result-adversarial/png/labels.csv", str, delimiter=","),
    )
    assert set(rows[1:, 3]) == {"7"} and len(rows) - 1 == result.png_files["written"] > 0
    Image.fromarray(~LEFT.numpy()).save("mask.png")
    ra(*command, "target='7'", "save_adversarial=png", fails="holds another measurement")
