"""Training losses: batch means, computed in float32 whatever the logits' type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ra_blocks.attacks.objectives import kl_divergence, pick, without


def cross_entropy_loss(logits: Tensor, labels: Tensor, *, label_smoothing: float = 0.0) -> Tensor:
    """The loss of natural training and, on attacked images, of SAT, Fast-AT and N-FGSM."""
    return F.cross_entropy(logits.float(), labels, label_smoothing=label_smoothing)


def trades_loss(
    clean_logits: Tensor, logits: Tensor, labels: Tensor, *, beta: float = 6.0, label_smoothing: float = 0.0
) -> Tensor:
    """CE(clean) + β·KL(clean ‖ attacked). As in the authors' code, the gradient takes both branches."""
    natural = cross_entropy_loss(clean_logits, labels, label_smoothing=label_smoothing)
    return natural + beta * kl_divergence(logits, clean_logits).mean()


def mart_loss(
    clean_logits: Tensor, logits: Tensor, labels: Tensor, *, beta: float = 5.0, label_smoothing: float = 0.0
) -> Tensor:
    """Boosted CE on the attacked image, plus β·KL weighted by the doubt about the clean one.

    The small constants are the authors'. Nothing is detached.
    """
    log_clean, attacked = clean_logits.float().log_softmax(1), logits.float().softmax(1)
    boost = -torch.log(1.0001 - without(attacked, labels).max(1).values + 1e-12)
    divergence = (log_clean.exp() * (log_clean - torch.log(attacked + 1e-12))).sum(1)
    doubt = 1.0000001 - pick(log_clean, labels).exp()
    boosted = cross_entropy_loss(logits, labels, label_smoothing=label_smoothing) + boost.mean()
    return boosted + beta * (doubt * divergence).mean()
