"""Which results can be compared."""

import json
from typing import NamedTuple

from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.suites import suite_of


class Protocol(NamedTuple):
    """What two results must share to stand in one column."""

    suite: str
    norm: str | None
    eps: float | None
    split: str
    samples: int
    images: str
    attacks: str


def protocol_of(result: Result) -> Protocol:
    settings = [
        {key: value for key, value in attack["settings"].items() if key not in ("seed", "batch_size")}
        for attack in result.attacks
    ]
    departures = [result.protocol.get("random_draws"), result.protocol.get("left_out")]
    return Protocol(
        result.suite,
        result.norm,
        result.eps,
        result.context.get("split", "given"),
        result.samples,
        result.protocol["images_sha256"] + result.protocol["labels_sha256"],
        json.dumps([settings, suite_of(result).variant(result), *departures], sort_keys=True),
    )
