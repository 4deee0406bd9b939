"""Rounds of random restarts. Where a batch has room, later rounds run beside the present one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ra_blocks.attacks.margin_search import Findings, MarginSearch, Pairs
from ra_blocks.core.devices import sent_to
from ra_blocks.core.seeds import seeded_generator


class Restart(NamedTuple):
    """One round. `attempt` seeds its random start, and `width` is how far it smooths ReLUs at first."""

    attempt: int
    steps: int
    width: float = 0.0


class _Job(NamedTuple):
    image: int
    target: int
    restart: Restart


class Restarts:
    """Runs the rounds of `plan`, and on a GPU fills a small batch with later rounds.

    What a later round finds is recorded only once that round is asked for, so running ahead changes no
    verdict.

    Args:
        smooth: Is called before each step with the smoothing width of each row.
    """

    def __init__(
        self,
        search: MarginSearch,
        seeds: list[int],
        plan: Sequence[Restart],
        smooth: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.search, self.seeds, self.plan, self.smooth = search, seeds, plan, smooth
        self._rows: dict[_Job, int] = {}
        """The row in `_ahead` of each job that ran ahead."""
        self._ahead: list[Tensor] = []
        """For each of those rows, the progress that it reached and then its `Findings`."""

    def run(self, pairs: Pairs, number: int) -> Tensor:
        """The round of this `number`, for these pairs. Returns the progress of each in this round alone."""
        keys = torch.stack([pairs.image, pairs.target], 1).tolist()
        jobs = [_Job(image, target, self.plan[number]) for image, target in keys]
        missing = [job for job in jobs if job not in self._rows]
        together = self._rounds_with_room(number, len(missing))
        if len(together) == 1 and len(missing) == len(jobs):
            return self._ascend(self.search, pairs, jobs)
        if missing:
            longest_first = sorted(together, key=lambda restart: -restart.steps)
            self._run_ahead([job._replace(restart=restart) for restart in longest_first for job in missing])
        rows = sent_to(pairs.image, [self._rows[job] for job in jobs])
        reached, *findings = (column[rows] for column in self._ahead)
        self.search.record(pairs.image, Findings(*findings))
        return reached

    def _rounds_with_room(self, number: int, pairs: int) -> Sequence[Restart]:
        """The rounds from `number` on that can run together, in no more calls than the longest takes alone.

        The longest may have twice the steps of the first.
        """
        chosen = self.plan[number : number + 1]
        for end in range(number + 2, len(self.plan) + 1) if self.search.fills_batches else ():
            steps = [restart.steps for restart in self.plan[number:end]]
            if max(steps) <= 2 * steps[0] and pairs * sum(steps) <= self.search.batch_size * max(steps):
                chosen = self.plan[number:end]
        return chosen

    def _run_ahead(self, jobs: list[_Job]) -> None:
        """Run the jobs in a separate search, where each is an image of its own, and keep the results."""
        image, target = sent_to(self.search.labels, [job[:2] for job in jobs]).T
        separate, nothing = self.search.subset(image), torch.zeros(len(jobs), device=image.device)
        pairs = Pairs(torch.arange(len(jobs), device=image.device), target, nothing, nothing)
        columns = [self._ascend(separate, pairs, jobs), *separate.findings()]
        known = len(self._ahead[0]) if self._ahead else 0
        self._ahead = list(map(torch.cat, zip(self._ahead, columns, strict=True))) if known else columns
        self._rows |= {job: known + row for row, job in enumerate(jobs)}

    def _ascend(self, search: MarginSearch, pairs: Pairs, jobs: list[_Job]) -> Tensor:
        generators = [
            seeded_generator(self.seeds[job.image], job.target, job.restart.attempt) for job in jobs
        ]
        point = search.threat.start_on_edge(search.images[pairs.image], generators)
        widths = sent_to(pairs.image, [job.restart.width for job in jobs])

        def fade(rows: Tensor, done: Tensor) -> None:
            if self.smooth:
                self.smooth(widths[rows] * (1 - done))

        started = Pairs(pairs.image, pairs.target, pairs.first, pairs.progress, point)
        return search.ascend(started, [job.restart.steps for job in jobs], fade)
