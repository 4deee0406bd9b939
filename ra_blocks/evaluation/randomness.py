"""Models that draw noise in eval mode: finding them out, and scoring them over repeated draws."""

import pickle
import random

import numpy as np
import torch
from torch import Tensor, nn

from ra_blocks.attacks.attack import Attack, changed
from ra_blocks.attacks.eot import Averaged
from ra_blocks.attacks.guard import seed_globally
from ra_blocks.attacks.objectives import differ, is_correct, logits_of, margin
from ra_blocks.core.seeds import derive_seed
from ra_blocks.evaluation.referee import Referee

CALLS = 16
"""A model that tosses one coin for each call passes for deterministic once in 2**15 times."""
CALLS_AFTER_A_DRAW = 400
"""For a model that was seen to use a global random state, whose noise may be rare."""


def _random_states(device: torch.device) -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps([[state.numpy() for state in states], random.getstate(), np.random.get_state()])


def is_random(model: nn.Module, images: Tensor) -> bool:
    """Whether the same images give different logits from call to call."""
    before, first = _random_states(images.device), logits_of(model, images)
    calls = CALLS if _random_states(images.device) == before else CALLS_AFTER_A_DRAW
    return any(differ(first, logits_of(model, images)) for _ in range(calls - 1))


class RandomReferee(Referee):
    """Scores each image by the share of `draws` in which it is correct.

    It keeps the worst attacked form of each image, and scores that on new draws: the draws that chose a form
    would flatter the attack. An image is `standing`, and meets the next attack, while any draw gets it right.
    """

    def __init__(
        self, model: nn.Module, images: Tensor, labels: Tensor, *, seed: int, batch_size: int, draws: int
    ) -> None:
        self.draws, self._scorings = draws, 0
        super().__init__(model, images, labels, seed=seed, batch_size=batch_size)

    def _rule_on_clean(self) -> None:
        shares, self._clean_attack_score, self.logits = self._draw(self.images, self.labels)
        self.clean, self._clean_shares = shares > 0, shares

    def _draw(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's share of correct draws, its attack score, and its mean logits.

        The attack score is higher where fewer draws are correct, and the margin breaks ties.
        """
        # An attack puts the random state back, and its draws must not come again.
        self._scorings += 1
        seed_globally(derive_seed(self.seed, "draws", self.fingerprints[0], self._scorings))
        draws = [self.score(images) for _ in range(self.draws)]
        shares = torch.stack([is_correct(logits, labels) for logits in draws]).sum(0) / self.draws
        mean = torch.stack(draws).mean(0)
        relative = (margin(mean, labels) / (mean.amax(1) - mean.amin(1))).nan_to_num(0.0)
        return shares, relative / (4 * self.draws) - shares, mean

    def restart(self, standing: Tensor) -> None:
        super().restart(standing)
        self._shares, self._attack_score = self._clean_shares * standing, self._clean_attack_score.clone()

    def verdicts(self) -> Tensor:
        return self._shares.clone()

    def clean_verdicts(self) -> Tensor:
        return self._clean_shares

    def _attack_and_model(self, attack: Attack) -> tuple[Attack, nn.Module]:
        if attack.averages_draws:
            return attack, self.model
        return changed(attack, early_stop=False), Averaged(self.model, self.draws)

    def _rule_on_attacked(self, rows: Tensor, admitted: Tensor) -> Tensor:
        logits, is_new = self.logits[rows], self._has_moved(rows, admitted)
        if is_new.any():
            rows, admitted = rows[is_new], admitted[is_new]
            shares, attack_score, mean = self._draw(admitted, self.labels[rows])
            logits[is_new] = mean
            self.not_finite[rows] |= ~mean.max(1).values.isfinite()
            if (is_worse := attack_score > self._attack_score[rows]).any():
                rows = rows[is_worse]
                self.adversarial[rows], self._attack_score[rows] = admitted[is_worse], attack_score[is_worse]
                self.predictions[rows], self.standing[rows] = mean[is_worse].argmax(1), shares[is_worse] > 0
                self._shares[rows] = self._draw(admitted[is_worse], self.labels[rows])[0]
        return logits
