"""Phrases that several captions and sentences share."""

from collections.abc import Iterable, Sequence

from ra_blocks.core.arguments import some_of

SPREAD_NOTE = "Mean ± standard deviation over seeds."


def counted(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as `1 seed` or `1,000 images`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def listed(names: Sequence[str], limit: int = 6) -> str:
    """The first few names. If any has a comma in it, each is quoted, so that one can tell where it ends."""
    has_comma = any("," in name for name in names)
    return some_of([f"“{name}”" for name in names] if has_comma else names, limit)


def seed_counts(counts: Iterable[int]) -> str:
    """`3 seeds`, or `1 to 3 seeds` where the counts differ."""
    ordered = sorted(counts)
    fewest, most = ordered[0], ordered[-1]
    return counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
