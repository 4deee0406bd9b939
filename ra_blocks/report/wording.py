"""Phrases that several captions and sentences share."""

from collections.abc import Iterable

SPREAD_NOTE = "Mean ± standard deviation over seeds."


def counted(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as `1 seed` or `1,000 images`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def seed_counts(counts: Iterable[int]) -> str:
    """`3 seeds`, or `1 to 3 seeds` where the counts differ."""
    ordered = sorted(counts)
    fewest, most = ordered[0], ordered[-1]
    return counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
