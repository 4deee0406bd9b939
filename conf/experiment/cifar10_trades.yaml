# @package _global_
defaults:
  - override /data: cifar10
  - override /method: trades
  - override /optimizer: sgd
  - override /schedule: step

recipe:
  source: >-
    Peng et al. 2023, Tables 2 and 6. The settings are those of Zhang et al. 2019 (yaodongyu/TRADES).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 82.26, autoattack: 49.91, pgd20: 54.50}
    ra_resnet50_cifar: {clean: 82.80, autoattack: 51.23, pgd20: 55.44}
    wrn22_10: {clean: 81.81, autoattack: 51.06, pgd20: 55.21}
    ra_wrn22_10: {clean: 82.27, autoattack: 51.71, pgd20: 56.20}
    wrn28_10: {clean: 83.86, autoattack: 51.79, pgd20: 55.69}
    ra_wrn28_10: {clean: 83.29, autoattack: 52.10, pgd20: 56.31}
  eps: 8/255
  in_searches: [eval.suite=fast]
  assumed: >-
    The paper's CIFAR code was not released. We train at 8/255 where TRADES has 0.031, with its ratio of
    step to budget, spare norms and biases from weight decay, and hold out 1,000 training images. Our loss
    takes one clean pass where theirs takes two.

eps: 8/255
method:
  beta: 6.0
  steps: 10
  step_ratio: 0.2258  # 0.007 / 0.031
optimizer:
  lr: 0.1
  weight_decay: 2.0e-4
schedule:
  milestones: [0.973684]  # After 74 of 76 epochs.
trainer:
  precision: auto
  max_epochs: 76
eval:
  suite: autoattack
