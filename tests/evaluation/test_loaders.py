"""A Dataset or DataLoader gives the result of the same images in a tensor."""

import gc

import pytest
import torch
from support import Then, class_folders, linear_model
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_modules import SAT
from ra_blocks import InputError, evaluate
from ra_blocks.evaluation.result import protocol_of


class Streamed(data.IterableDataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __iter__(self):
        return iter(self.pairs)


SOURCES = {
    "dataset": lambda pairs: pairs,
    "list of pairs": list,
    "dictionaries": lambda pairs: [{"image": x, "label": int(y)} for x, y in pairs],
    "shuffled": lambda pairs: data.DataLoader(pairs, 7, shuffle=True, drop_last=True),
    "a process's share": lambda pairs: data.DataLoader(
        pairs, 7, sampler=data.DistributedSampler(pairs, 2, 1)
    ),
    "streamed": lambda pairs: Streamed(list(pairs)),
    "generator": lambda pairs: (batch for batch in data.DataLoader(pairs, 9)),
    "list of batches": lambda pairs: list(data.DataLoader(pairs, 9)),
}


def assert_same(found, expected):
    assert found.to_dict()["images"] == expected.to_dict()["images"] and protocol_of(found) == protocol_of(
        expected
    )


@pytest.mark.parametrize("source", SOURCES)
def test_any_source_of_labelled_images(trained, digit_batch, source):
    images, labels = (tensor[:40].clone() for tensor in digit_batch)
    images[::2] *= 0.999  # These have more than 8 bits.
    options = {"eps": 0.15, "suite": "pgd", "steps": 2, "samples": 30, "batch_size": 4}
    given = SOURCES[source](data.TensorDataset(images, labels))
    state = torch.get_rng_state()
    assert_same(evaluate(trained, given, **options), evaluate(trained, images, labels, **options))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_split_brings_its_labels(trained, digits, digit_batch):
    assert_same(
        evaluate(trained, digits.test, eps=0.1, suite="pgd", samples=20),
        evaluate(trained, *digit_batch, eps=0.1, suite="pgd", samples=20),
    )


def test_torchvisions_folder_with_normalisation(tmp_path):
    root, network, statistics = (
        class_folders(tmp_path / "d") / "test",
        linear_model(192, 2),
        {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]},
    )
    steps = [v2.PILToTensor(), lambda image: image / 255]
    pixels, normalized = (
        ImageFolder(root, v2.Compose(each)) for each in (steps, [*steps, v2.Normalize(**statistics)])
    )
    expected = evaluate(Then(network, before=v2.Normalize(**statistics)), pixels, eps=0.01)
    assert 0 < expected.robust_accuracy < expected.clean_accuracy
    assert_same(evaluate(network, data.DataLoader(normalized, 5), eps=0.01, **statistics), expected)
    assert_same(evaluate(SAT(network, **statistics), normalized, eps=0.01), expected)
    assert torch.equal(
        evaluate(network, *data.default_collate(list(normalized)), eps=0.01, **statistics).robust,
        expected.robust,
    )
    for source, message in ((normalized, "mean= and std="), (ImageFolder(root), "ToTensor")):
        with pytest.raises(InputError, match=message):
            evaluate(network, source, eps=0.01)


def test_a_loaders_images_are_not_held_in_memory():
    def live_pixels():
        return sum(o.numel() for o in gc.get_objects() if type(o) is torch.Tensor and o.shape[-2:] == (7, 9))

    batches, most = ((torch.rand(10, 1, 7, 9), torch.zeros(10, dtype=torch.long)) for _ in range(30)), []
    result = evaluate(
        linear_model(63, 2), batches, eps=0, batch_size=20, on_progress=lambda _: most.append(live_pixels())
    )
    assert result.samples == 300 and 0 < max(most) < 150 * 63
