"""Fingerprints of images, the copies that they reveal, and the record of which images a run has seen."""

import base64
import enum
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ra_blocks.core.errors import InputError

_SIDE = 10
FINGERPRINT = np.dtype(
    [("digest", "<u8"), ("pattern", "i1", _SIDE**2), ("contrast", "<f2"), ("colour", "u1", 3)]
)
"""A hash of the pixels, a grey thumbnail less its mean, that thumbnail's deviation, and the mean colour."""

_REACHES = (0.15, 0.3)
"""The most distance between the unit-length patterns of near copies, and between those of a video's next
frames. They are correlations of 0.989 and 0.955."""
_GAP = 3
"""Near copies are this many times closer to each other than to any image that is no copy. So where many
images resemble each other, as handwritten ones do, only the very closest count."""
_CHAIN_GAP = 1.5
"""A chain stands apart if nothing else is within this many reaches. One of handwritten ones never does."""
_MOST_GAIN, _MOST_SHIFT, _MOST_TINT = 1.6, 64, 24
_MOST_OF_A_CLASS, _FEWEST_LOOKALIKES = 2 / 3, 4
"""A cluster with more of a class than this is what the class looks like, and no set of copies."""
_ORDERS, _NEIGHBOURS, _PLANES = 12, 8, 48

_Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The rows of the first images and of the second, and their distances."""


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def fingerprint(image: Image.Image, exact: bytes | None = None) -> tuple[int, np.ndarray, float, np.ndarray]:
    """The `FINGERPRINT` of an RGB image. `exact` holds its pixels if they had more than 8 bits."""
    pattern = np.asarray(image.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)).ravel()
    pattern = pattern - pattern.mean()
    return (
        digest(repr(image.size).encode() + (exact or image.tobytes())),
        np.rint(pattern * (127 / max(np.abs(pattern).max(), 0.01))),
        float(np.sqrt(pattern @ pattern)) / _SIDE,
        np.array(image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))),
    )


def connected(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each of `count` things, which those share that a chain of the given pairs joins."""
    pairs = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(pairs, directed=False)[1]


def _neighbours(fingerprints: np.ndarray, labels: np.ndarray) -> list[_Pairs]:
    """Pairs that include each image's most similar ones. Within a class, a mirror image is similar too.

    Sorting by the side of random planes brings similar patterns together (Charikar 2002). Each image is
    compared with a fixed number of its neighbours in several such orders, and never with all others.
    """
    rows = np.flatnonzero(fingerprints["pattern"].any(1)).astype(np.int32)  # A flat image has none.
    squares = fingerprints["pattern"][rows].reshape(-1, _SIDE, _SIDE)
    patterns = np.concatenate([squares, squares[..., ::-1]], dtype=np.float32).reshape(-1, _SIDE**2)
    patterns /= np.linalg.norm(patterns, axis=1, keepdims=True)
    centre, found = patterns.sum(0) / max(len(patterns), 1), []
    for planes in np.random.RandomState(0).randn(_ORDERS, _SIDE**2, _PLANES).astype(np.float32):
        order = np.lexsort(np.packbits(patterns @ planes > centre @ planes, axis=1).T)
        ordered, ordered_rows, is_mirrored = patterns[order], np.tile(rows, 2)[order], order >= len(rows)
        for step in range(1, _NEIGHBOURS + 1):
            first, second = ordered_rows[step:], ordered_rows[:-step]
            distances = np.sqrt(np.abs(2 - 2 * np.einsum("ij,ij->i", ordered[step:], ordered[:-step])))
            is_turned = is_mirrored[step:] != is_mirrored[:-step]
            distances[(first == second) | (is_turned & (labels[first] != labels[second]))] = np.inf
            found.append((first, second, distances))
    return found


def _near_pairs(fingerprints: np.ndarray, labels: np.ndarray) -> _Pairs:
    """The pairs whose patterns are those of near copies.

    A pair's gap is measured from its two images, and from the whole chain of pairs that it lies in. The
    frames of a moving video drift apart, so only their chain stands apart from all other images.
    """
    count, neighbours = len(fingerprints), _neighbours(fingerprints, labels)
    near = ([part[pairs[2] <= max(_REACHES)] for part in pairs] for pairs in neighbours)
    first, second, distances = map(np.concatenate, zip(*near, strict=True))

    def gaps_of(chains: np.ndarray, beyond: float) -> np.ndarray:
        gaps = np.full(count, np.inf, np.float32)
        for *ends, apart in neighbours:
            is_other = (chains[ends[0]] != chains[ends[1]]) & (apart > beyond)
            for end in ends:
                np.minimum.at(gaps, chains[end[is_other]], apart[is_other])
        return np.minimum(gaps[chains[first]], gaps[chains[second]])

    is_near = (distances <= min(_REACHES)) & (_GAP * distances <= gaps_of(np.arange(count), min(_REACHES)))
    for reach in _REACHES:
        is_link = distances <= reach
        gaps = gaps_of(connected(count, first[is_link], second[is_link]), reach)
        is_near |= is_link & (gaps >= np.maximum(_GAP * distances, _CHAIN_GAP * reach))
    return first[is_near], second[is_near], distances[is_near]


def _are_lit_alike(fingerprints: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether each pair has about the same contrast, brightness and tint. A grey copy has any tint."""
    contrast, colour = fingerprints["contrast"], fingerprints["colour"].astype(np.int16)
    brightness, is_grey = colour @ np.array([0.299, 0.587, 0.114], np.float32), np.ptp(colour, axis=1) == 0
    return (
        (contrast[first] <= _MOST_GAIN * contrast[second])
        & (contrast[second] <= _MOST_GAIN * contrast[first])
        & (np.abs(brightness[first] - brightness[second]) <= _MOST_SHIFT)
        & ((np.ptp(colour[first] - colour[second], axis=1) <= _MOST_TINT) | is_grey[first] | is_grey[second])
    )


def find_copies(fingerprints: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each image, which it shares with its copies and near copies. -1 is an unknown label.

    It comes with the labels of the classes whose images mostly look alike.
    """
    _, distinct, copy_of = np.unique(fingerprints["digest"], return_index=True, return_inverse=True)
    fingerprints, labels, count = fingerprints[distinct], labels[distinct], len(distinct)
    first, second, distances = _near_pairs(fingerprints, labels)
    clusters, known = connected(count, first, second), labels >= 0

    parts, sizes = np.unique(labels[known] * count + clusters[known], return_counts=True)
    totals = np.bincount(labels[known])
    fewest = min(_FEWEST_LOOKALIKES, totals.max(initial=2))
    lookalikes = parts[(sizes > _MOST_OF_A_CLASS * totals[parts // count]) & (sizes >= fewest)]
    # Among those, copies are the pairs that are far closer than is usual there.
    within = clusters[first]
    usual = np.bincount(within, distances)[within] / np.bincount(within)[within]
    is_copy = ~np.isin(within, lookalikes % count) | (_GAP * distances < usual)
    is_copy &= _are_lit_alike(fingerprints, first, second)
    return connected(count, first[is_copy], second[is_copy])[copy_of], lookalikes // count


class Use(enum.IntEnum):
    """What a run did with an image of its folder."""

    TRAIN = 0
    VAL = 1
    TEST = 2
    NONE = 3


_SEEN = np.dtype([("image", FINGERPRINT), ("label", "<i4"), ("use", "u1")])


def _encoded(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _decoded(text: str, dtype: np.dtype) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"The record of the images that were trained on is damaged ({error}).") from None


@dataclass(frozen=True, eq=False)
class Seen:
    """The images that a run had, each with its fingerprint, label and `Use`."""

    images: np.ndarray

    @classmethod
    def of(cls, *parts: tuple[np.ndarray, np.ndarray | int, Use]) -> Self:
        """Each part has fingerprints, their labels and their use."""
        tables = [np.zeros(len(fingerprints), _SEEN) for fingerprints, _, _ in parts]
        for table, part in zip(tables, parts, strict=True):
            table["image"], table["label"], table["use"] = part
        return cls(np.concatenate(tables))

    def to_text(self) -> str:
        return _encoded(self.images)

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(_decoded(text, _SEEN))

    def to_header(self) -> dict[str, str]:
        """The digests alone. Weights get published, and a thumbnail shows something of its image."""
        return {use.name.lower(): _encoded(np.unique(self.digests(use))) for use in Use}

    @classmethod
    def from_header(cls, header: Mapping[str, str]) -> Self:
        parts = []
        for use in Use:
            digests = _decoded(header.get(use.name.lower(), ""), FINGERPRINT["digest"])
            parts.append((fingerprints := np.zeros(len(digests), FINGERPRINT), -1, use))
            fingerprints["digest"] = digests
        return cls.of(*parts)

    def digests(self, *uses: Use) -> np.ndarray:
        return self.images["image"]["digest"][np.isin(self.images["use"], uses)]

    def has(self, fingerprints: np.ndarray, *uses: Use) -> np.ndarray:
        """Whether the run had each of these very images, for one of the `uses`."""
        return np.isin(fingerprints["digest"], self.digests(*uses))

    def after(self, earlier: Self) -> Self:
        """With the images that the initial weights had seen, as training images."""
        theirs = earlier.images[np.isin(earlier.images["use"], (Use.TRAIN, Use.VAL))]
        theirs = theirs[~self.has(theirs["image"], Use.TRAIN, Use.VAL)]
        theirs["label"][theirs["label"] >= 0] += self.images["label"].max() + 1
        theirs["use"] = Use.TRAIN
        return type(self)(np.concatenate([self.images, theirs]))

    def resembles(self, fingerprints: np.ndarray, labels: np.ndarray, *uses: Use) -> np.ndarray:
        """Whether each image is one that the run had for one of the `uses`, or a near copy of one.

        The run's own test images never are, so that a published test set stays whole.
        """
        stored = self.images[self.images["image"]["contrast"] > 0]
        # Where only digests are stored, the images that are here again supply their thumbnails.
        is_known = self.has(fingerprints, *Use)
        labels = np.where(is_known, labels + self.images["label"].max() + 1, -1)
        both = np.concatenate([stored["image"], fingerprints])
        clusters, _ = find_copies(both, np.concatenate([stored["label"], labels]))
        is_near, is_near_test = (
            np.isin(clusters[len(stored) :], clusters[self.has(both, *each)]) for each in (uses, [Use.TEST])
        )
        is_same = self.has(fingerprints, *uses) & ~self.has(fingerprints, Use.TEST)
        return is_same | (is_near & ~is_near_test)
