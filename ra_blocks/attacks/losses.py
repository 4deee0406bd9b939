"""Training losses: batch means, computed in float32 whatever the logits' type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ra_blocks.attacks.classifier import as_labels, is_soft
from ra_blocks.attacks.objectives import kl_divergence, pick, without


def cross_entropy_loss(logits: Tensor, labels: Tensor, *, label_smoothing: float = 0.0) -> Tensor:
    """The batch's mean cross-entropy, in float32. On attacked images, it is the loss of SAT and Fast-AT.

    Args:
        logits: Of shape (N, classes).
        labels: The classes, of shape (N,), or each class's share, of shape (N, classes).
        label_smoothing: The share of each label that is spread over all classes.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import cross_entropy_loss
        >>> cross_entropy_loss(torch.zeros(1, 2), torch.tensor([0]))  # log 2
        tensor(0.6931)
    """
    return F.cross_entropy(logits.float(), as_labels(labels), label_smoothing=label_smoothing)


def trades_loss(
    clean_logits: Tensor, logits: Tensor, labels: Tensor, *, beta: float = 6.0, label_smoothing: float = 0.0
) -> Tensor:
    """The batch's mean TRADES loss, CE(clean) + β·KL(clean ‖ attacked), in float32.

    As in the authors' code, the gradient flows through both sets of logits. The attack that belongs to it
    is `PGD(eps, loss="kl", start="gaussian")`.

    Args:
        clean_logits: For the clean images, of shape (N, classes).
        logits: For the attacked images, of the same shape.
        labels: The classes, of shape (N,), or each class's share, of shape (N, classes).
        beta: The weight of the KL term.
        label_smoothing: The share of each label that is spread over all classes.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import trades_loss
        >>> clean, labels = torch.zeros(1, 2), torch.tensor([0])
        >>> trades_loss(clean, clean, labels), trades_loss(clean, torch.tensor([[0.0, 1.0]]), labels)
        (tensor(0.6931), tensor(1.4138))
    """
    natural = cross_entropy_loss(clean_logits, labels, label_smoothing=label_smoothing)
    return natural + beta * kl_divergence(logits, clean_logits).mean()


def _boost(best_wrong: Tensor) -> Tensor:
    return -torch.log(1.0001 - best_wrong + 1e-12)


def _mixed_boost(probabilities: Tensor, shares: Tensor) -> Tensor:
    """The best wrong class is the likeliest one for every class but that one itself."""
    top, classes = probabilities.topk(2, dim=1)
    share = pick(shares, classes[:, 0])
    return share * _boost(top[:, 1]) + (1 - share) * _boost(top[:, 0])


def mart_loss(
    clean_logits: Tensor, logits: Tensor, labels: Tensor, *, beta: float = 5.0, label_smoothing: float = 0.0
) -> Tensor:
    """The batch's mean MART loss, in float32.

    It is a boosted cross-entropy on the attacked image, plus a KL term that is weighted by the doubt about
    the clean one. The small constants are the authors'. Nothing is detached. For mixed labels, it is
    the mean of each class's loss, weighted by the shares.

    Args:
        clean_logits: For the clean images, of shape (N, classes).
        logits: For the attacked images, of the same shape.
        labels: The classes, of shape (N,), or each class's share, of shape (N, classes).
        beta: The weight of the KL term.
        label_smoothing: The share of each label that is spread over all classes.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import mart_loss
        >>> mart_loss(torch.zeros(1, 2), torch.zeros(1, 2), torch.tensor([0]))  # About 2 log 2.
        tensor(1.3861)
    """
    log_clean, attacked = clean_logits.float().log_softmax(1), logits.float().softmax(1)
    labels = as_labels(labels)
    boost = (
        _mixed_boost(attacked, labels) if is_soft(labels) else _boost(without(attacked, labels).max(1).values)
    )
    divergence = (log_clean.exp() * (log_clean - torch.log(attacked + 1e-12))).sum(1)
    belief = (labels * log_clean.exp()).sum(1) if is_soft(labels) else pick(log_clean, labels).exp()
    doubt = 1.0000001 - belief
    boosted = cross_entropy_loss(logits, labels, label_smoothing=label_smoothing) + boost.mean()
    return boosted + beta * (doubt * divergence).mean()
