"""Each image's distance to the nearest misclassified one, as the evaluation itself has confirmed it."""

import copy

import torch
from torch import Tensor

from ra_blocks.attacks.attack import masked
from ra_blocks.attacks.fast import StageLog
from ra_blocks.attacks.fast.smallest import Smallest
from ra_blocks.attacks.noise import per_image
from ra_blocks.evaluation.evaluator import Evaluator
from ra_blocks.evaluation.suite import Conditions


def smallest_attack(conditions: Conditions, **more: object) -> Smallest:
    threat, limit = conditions.threat, conditions.limit or 0
    return Smallest(limit, norm=threat.norm, budget=threat.eps, batch_size=conditions.batch_size, **more)  # type: ignore[arg-type]


def _sizes(evaluator: Evaluator, conditions: Conditions) -> Tensor:
    """Of the changes that broke the images. One that is at a budget, but for rounding, is within it."""
    sizes = conditions.threat.size(evaluator.adversarial - evaluator.images).cpu().double()
    for budget in (conditions.threat.eps, conditions.limit or 0):
        sizes[(sizes > budget) & (sizes <= budget * (1 + 1e-5) + 1e-7)] = budget
    return sizes.masked_fill(evaluator.robust.cpu(), torch.inf)


def find_distances(evaluator: Evaluator, conditions: Conditions, log: StageLog) -> tuple[Tensor, Evaluator]:
    """The distances on the host, and a second evaluator with the images that prove them.

    What `evaluator` has found so far counts too, and it is left as it is.
    """
    own, rows = copy.copy(evaluator), evaluator.clean.nonzero()[:, 0]
    own.restart()
    attack = smallest_attack(conditions, clean_outputs=own.logits[rows], log=log)
    if len(rows) and attack.eps:
        found, _ = own.attack_rows("curve", attack, rows)
        for growth in (1.001, 1.01, 1.1):  # A point on the boundary can fall on either side of it.
            left = own.robust[rows].nonzero()[:, 0]
            clean = own.images[rows[left]]
            further = masked(attack, own.mask).threat.project(clean.lerp(found[left], growth), clean)
            own.score_attacked(rows[left], further)
    evaluator.left_out |= log.failed
    sizes, earlier = _sizes(own, conditions), _sizes(evaluator, conditions)
    is_nearer = (earlier < sizes).to(own.robust.device)
    own.adversarial = evaluator.adversarial.where(per_image(is_nearer, own.images), own.adversarial)
    own.predictions = evaluator.predictions.where(is_nearer, own.predictions)
    return sizes.minimum(earlier), own
