# @package _global_
defaults:
  - override /data: mnist
  - override /model: wong_mnist
  - override /method: fast_at
  - override /optimizer: adamw
  - override /schedule: cyclic

recipe:
  source: >-
    Wong et al. 2020 (locuslab/fast_adversarial, MNIST/train_mnist.py). It is frail: some seeds end with no robustness.
  published:  # Per cent. These are the authors' figures, not ours. Their PGD has 10 restarts.
    wong_mnist: {clean: 98.5, pgd50: 88.8}
  eps: 0.3
  assumed: >-
    We hold out 1,000 training images, which the authors train on.

eps: 0.3
data:
  batch_size: 100
method:
  start: unclipped
optimizer:  # Without decay, this is Adam.
  lr: 5.0e-3
  beta2: 0.999
  weight_decay: 0.0
schedule:
  knots: [[0, 0], [0.4, 1], [1, 0]]
  momentum_dip: 0.0
  ahead: true
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 10  # The authors keep the last epoch.
