"""FORWARD: moved to `ra_blocks.report.images`."""

from ra_blocks.report.images import plot_attack, plot_gradients, plot_loss_surface

__all__ = ["plot_attack", "plot_gradients", "plot_loss_surface"]
