"""Keeping test images apart from training images: when a folder is divided, and when a model is scored.

Whether an image may be tested on depends on that image alone, or on its group. Anything else would let a
new file move an old one from training to testing. So a near copy that falls on the other side than the rest
of its cluster is left out, and never moved.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from torchvision.transforms.functional import to_pil_image

from lightning_modules.data.fingerprints import FINGERPRINT, Seen, Use, connected, find_copies, fingerprint
from lightning_modules.data.image_files import ImageFiles, paths_of
from lightning_modules.data.splits import Split, Splits
from ra_blocks.core.errors import InputError
from ra_blocks.core.seeds import derive_seed

_USES = {"train": Use.TRAIN, "val": Use.VAL, "test": Use.TEST}
_SEEDS_TRIED = 20


def fingerprints_of(split: Split, *, skips: bool = True) -> np.ndarray:
    """Files are taken as they are stored, whatever size they are read at."""
    indices = torch.arange(len(split))
    if isinstance(split.images, ImageFiles):
        return split.images.survey(skips=skips)[split.store_rows(indices).numpy()]
    images = (to_pil_image(image[:3]) for part in indices.split(256) for image in split.take(part))
    return np.fromiter((fingerprint(image.convert("RGB")) for image in images), FINGERPRINT)


def seen_in(splits: Mapping[str, Split]) -> Seen:
    """The record of a run on these splits. It includes the files of their folders that are in none."""
    parts = [(fingerprints_of(split), split.labels.numpy(), _USES[name]) for name, split in splits.items()]
    used, stores = Seen.of(*parts), {id(split.images): split.images for split in splits.values()}
    files = [store.survey(skips=True) for store in stores.values() if isinstance(store, ImageFiles)]
    return Seen.of(*parts, *((each[~used.has(each, *Use)], -1, Use.NONE) for each in files))


def group_keys(split: Split, pattern: object, *, must_match: bool = True) -> list[str]:
    """What `pattern` finds in each file's name or, if it has a slash, in its path within the split."""
    try:
        compiled = re.compile(pattern if isinstance(pattern, str) else "")
    except re.error as error:
        raise InputError(f"data.group={pattern} is not a regular expression: {error}.") from None
    if not compiled.pattern:
        raise InputError(f"data.group must be a regular expression, such as '^(\\d+)_', not {pattern!r}.")
    keys = []
    for path in paths_of(split):
        below = path.removeprefix(split.origin + os.sep).replace(os.sep, "/")
        name = below if "/" in compiled.pattern else below.rpartition("/")[2]
        match = compiled.search(name)
        if must_match and not (match and match[0]):
            raise InputError(
                f"data.group={pattern} finds nothing in {name!r}. Correct it, or end it with |^.+ to make "
                "each such file a group of its own."
            )
        keys.append(("/".join(filter(None, match.groups())) or match[0]) if match else path)
    return keys


def _cluster_sides(
    is_test: np.ndarray, clusters: np.ndarray, digests: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Whether each image's cluster is tested on.

    It follows the member with the lowest digest, unless that leaves a class without one of the sides.
    Training comes first.
    """
    order = digests.argsort(kind="stable")
    _, first, clusters_in_order = np.unique(clusters[order], return_index=True, return_inverse=True)
    sides = np.empty_like(is_test)
    sides[order] = is_test[order[first]][clusters_in_order]
    for side in (False, True):
        for label in np.setdiff1d(labels, labels[(sides == side) & (is_test == side)]):
            own = order[labels[order] == label]
            able = own[is_test[own] == side]
            if len(able) and (not side or len(np.unique(clusters[own])) > 1):
                sides[clusters == clusters[able[0]]] = side
    return sides


def _divided(
    split: Split, keys: Sequence[object], clusters: np.ndarray, share: float, seed: int
) -> np.ndarray:
    """The `Use` of each image of a folder that has no test images of its own."""
    digests, labels = fingerprints_of(split)["digest"], split.labels.numpy()

    def uses(seed: int) -> np.ndarray:
        is_test = np.array([derive_seed(seed, "test", ascii(key)) < share * 2**63 for key in keys])
        is_kept = is_test == _cluster_sides(is_test, clusters, digests, labels)
        return np.where(is_kept, np.where(is_test, Use.TEST, Use.TRAIN), Use.NONE)

    def trained_classes(seed: int) -> int:
        """Once validation has its images too. It is 0 if a split would be empty."""
        found = uses(seed)
        with suppress(InputError):
            rest, _ = only_where(split, found == Use.TRAIN).divide(1, seed)
            return len(rest.labels.unique()) if Use.TEST in found else 0
        return 0

    if Use.TEST in (found := uses(seed)) and len(np.unique(clusters[found == Use.TRAIN])) > 1:
        return found
    other = max(range(_SEEDS_TRIED), key=trained_classes)
    raise InputError(
        f"{split.origin} has too few different images or groups to test on a share of {share}. "
        + (f"Set data.split_seed={other}, add images" if trained_classes(other) else "Add images")
        + ", or arrange them in folders `train` and `test`."
    )


def _with_groups(split: Split, clusters: np.ndarray, keys: Sequence[object]) -> Split:
    """Images that share a cluster or a key form a group."""
    count, numbers = len(split), dict[object, int]()
    same_key = [numbers.setdefault(key, row) for row, key in enumerate(keys)]
    _, first, cluster_of = np.unique(clusters, return_index=True, return_inverse=True)
    groups = connected(count, np.tile(np.arange(count), 2), np.concatenate([same_key, first[cluster_of]]))
    return (
        dataclasses.replace(split, groups=torch.from_numpy(groups).long())
        if groups.max() + 1 < count
        else split
    )


def only_where(split: Split, is_kept: np.ndarray, origin: str | None = None) -> Split:
    return split.subset(torch.from_numpy(np.flatnonzero(is_kept)), origin or split.origin)


def separated(
    splits: Mapping[str, Split], *, group: object, share: float, seed: int, skips: bool
) -> tuple[dict[str, Split], tuple[str, ...]]:
    """Splits of files that have no image or near copy in common, and notes on what that left out.

    Without test images, a `share` of the training images become those. Of folders that overlap, the test
    folder stays whole, since figures on a published test set must be comparable, and training gives way.
    """
    names, sizes = list(splits), [len(split) for split in splits.values()]
    fingerprints = [fingerprints_of(split, skips=skips) for split in splits.values()]
    labels = np.concatenate([split.labels.numpy() for split in splits.values()])
    clusters, lookalikes = find_copies(np.concatenate(fingerprints), labels)
    folders = np.repeat([_USES[name] for name in names], sizes)
    uses, splits, notes = folders.copy(), dict(splits), []

    if train := splits.get("train"):
        digests, own = fingerprints[names.index("train")]["digest"], clusters[folders == Use.TRAIN]
        keys = digests.tolist() if group is None else group_keys(train, group)
        splits["train"] = grouped = _with_groups(train, own, keys)
        if "test" not in splits:
            uses[folders == Use.TRAIN] = _divided(grouped, keys, own, share, seed)
            is_test = uses[folders == Use.TRAIN] == Use.TEST
            splits["test"] = only_where(train, is_test, f"held out of {train.origin}")
            if group is None and len(alike := np.flatnonzero(np.isin(train.labels.numpy(), lookalikes))):
                notes.append(
                    f"Most images of {len(lookalikes)} class(es) look alike, such as "
                    f"{paths_of(train, torch.from_numpy(alike[:1]))[0]}, and are in every split. If they are "
                    "frames of one video, the figures will be too high: add videos, and set data.group."
                )
    for use in (Use.TEST, Use.VAL):
        uses[(uses < use) & np.isin(clusters, clusters[uses == use])] = Use.NONE

    left_out = []
    for name in names:
        split, own = splits[name], uses[folders == _USES[name]]
        if not (own == _USES[name]).any():
            raise InputError(
                f"Every image of {split.origin} is a copy or near copy of one that is scored. Use other "
                "images, or set data.root to one folder of classes, which is then divided."
            )
        left_out += paths_of(split, torch.from_numpy(np.flatnonzero(own == Use.NONE)))
        splits[name] = only_where(split, own == _USES[name])
    if left_out:
        notes.append(
            f"Left out {len(left_out):,} image(s) that have a copy or near copy in another split, such as "
            f"{left_out[0]}"
        )
    return splits, tuple(notes)


def unseen(split: Split, seen: Seen, *uses: Use, skips: bool = True) -> np.ndarray:
    """Whether each image is free to be scored: the run had neither it nor its like for one of the `uses`."""
    fingerprints = fingerprints_of(split, skips=skips)
    is_test = seen.has(fingerprints, Use.TEST)
    if seen.has(fingerprints, *Use).all() and is_test.any() and seen.has(fingerprints, Use.TRAIN).any():
        return (
            is_test  # The folder that the run divided. The images that it left unused would alter its figure.
        )
    is_seen = seen.resembles(fingerprints, split.labels.numpy(), *uses)
    if split.groups is not None:
        groups = split.groups.numpy()
        is_seen |= np.isin(groups, groups[seen.has(fingerprints, *uses)]) & ~is_test
    return ~is_seen


def after(splits: Splits, earlier: Seen, source: object) -> Splits:
    """`splits` for a run that learns from the weights in `source`, which saw the images of `earlier`."""
    assert splits.train is not None
    changed, count = dict[str, Split](), 0
    for name, split in splits.present().items():
        uses = (Use.TRAIN, Use.VAL) if name == "test" else (Use.TRAIN,)
        is_new = ~earlier.resembles(fingerprints_of(split), split.labels.numpy(), *uses)
        if not is_new.any() and (name != "train" or splits.val is None):
            raise InputError(
                f"{source} was trained on all images of {split.origin}, so none is left to score "
                "it. Use the folders and data.split_seed of that run, or add new images."
            )
        if name != "train":
            changed[name], count = only_where(split, is_new), count + int((~is_new).sum())
        elif not is_new.all():
            groups = torch.arange(len(split)) if split.groups is None else split.groups
            is_spent = torch.isin(groups, groups[torch.from_numpy(~is_new)])
            changed[name] = dataclasses.replace(split, groups=groups.masked_fill(is_spent, -1))
    note = f"Left out {count:,} image(s) from scoring that the initial weights or a teacher have seen"
    return dataclasses.replace(splits, notes=(*splits.notes, *[note] * bool(count)), **changed)  # type: ignore[arg-type]
