"""Training losses: batch means, computed in float32 whatever the logits' type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ra_blocks.attacks.objectives import kl_divergence, pick, without


def cross_entropy_loss(logits: Tensor, labels: Tensor, *, label_smoothing: float = 0.0) -> Tensor:
    """The batch's mean cross-entropy, in float32. On attacked images, it is the loss of SAT and Fast-AT.

    Args:
        logits: Of shape (N, classes).
        labels: The classes, of shape (N,).
        label_smoothing: The share of each label that is spread over all classes.

    Example:
        >>> import torch
        >>> from ra_blocks.attacks import cross_entropy_loss
        >>> cross_entropy_loss(torch.zeros(1, 2), torch.tensor([0]))  # log 2
        tensor(0.6931)
    """
    return F.cross_entropy(logits.float(), labels, label_smoothing=label_smoothing)


def trades_loss(
    clean_logits: Tensor, logits: Tensor, labels: Tensor, *, beta: float = 6.0, label_smoothing: float = 0.0
) -> Tensor:
    """The batch's mean TRADES loss, CE(clean) + β·KL(clean ‖ attacked), in float32.

    As in the authors' code, the gradient flows through both sets of logits. The attack that belongs to it
    is `PGD(eps, loss="kl", start="gaussian")`.

    Args:
        clean_logits: For the clean images, of shape (N, classes).
        logits: For the attacked images, of the same shape.
        labels: The classes, of shape (N,).
        beta: The weight of the KL term.
        label_smoothing: The share of each label that is spread over all classes.

    Example:
        >>> import torch
        >>> from ra_blocks.attacks import trades_loss
        >>> clean, labels = torch.zeros(1, 2), torch.tensor([0])
        >>> trades_loss(clean, clean, labels), trades_loss(clean, torch.tensor([[0.0, 1.0]]), labels)
        (tensor(0.6931), tensor(1.4138))
    """
    natural = cross_entropy_loss(clean_logits, labels, label_smoothing=label_smoothing)
    return natural + beta * kl_divergence(logits, clean_logits).mean()


def mart_loss(
    clean_logits: Tensor, logits: Tensor, labels: Tensor, *, beta: float = 5.0, label_smoothing: float = 0.0
) -> Tensor:
    """The batch's mean MART loss, in float32.

    It is a boosted cross-entropy on the attacked image, plus a KL term that is weighted by the doubt about
    the clean one. The small constants are the authors'. Nothing is detached.

    Args:
        clean_logits: For the clean images, of shape (N, classes).
        logits: For the attacked images, of the same shape.
        labels: The classes, of shape (N,).
        beta: The weight of the KL term.
        label_smoothing: The share of each label that is spread over all classes.

    Example:
        >>> import torch
        >>> from ra_blocks.attacks import mart_loss
        >>> mart_loss(torch.zeros(1, 2), torch.zeros(1, 2), torch.tensor([0]))  # About 2 log 2.
        tensor(1.3861)
    """
    log_clean, attacked = clean_logits.float().log_softmax(1), logits.float().softmax(1)
    boost = -torch.log(1.0001 - without(attacked, labels).max(1).values + 1e-12)
    divergence = (log_clean.exp() * (log_clean - torch.log(attacked + 1e-12))).sum(1)
    doubt = 1.0000001 - pick(log_clean, labels).exp()
    boosted = cross_entropy_loss(logits, labels, label_smoothing=label_smoothing) + boost.mean()
    return boosted + beta * (doubt * divergence).mean()
