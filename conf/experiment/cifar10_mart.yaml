# @package _global_
defaults:
  - override /data: cifar10
  - override /method: mart
  - override /optimizer: sgd
  - override /schedule: step

recipe:
  source: >-
    Peng et al. 2023, Table 2. The settings are the WRN ones of Wang et al. 2020 (YisenWang/MART).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 77.98, autoattack: 47.17, pgd20: 52.70}
    ra_resnet50_cifar: {clean: 79.60, autoattack: 49.19, pgd20: 56.47}
    wrn28_10: {clean: 82.83, autoattack: 50.30, pgd20: 57.00}
    ra_wrn28_10: {clean: 82.85, autoattack: 50.81, pgd20: 57.35}
  eps: 8/255
  in_searches: [eval.suite=fast]
  assumed: >-
    The paper's CIFAR code was not released. We use MART's WRN settings for every network, train at 8/255
    where MART has 0.031, spare norms and biases from weight decay, and hold out 1,000 training images.

eps: 8/255
method:
  beta: 6.0
  steps: 10
  step_ratio: 0.2258  # 0.007 / 0.031
optimizer:
  lr: 0.1
  weight_decay: 7.0e-4
schedule:
  milestones: [0.822222, 0.988889]  # After 74 and 89 of 90 epochs.
trainer:
  precision: auto
  max_epochs: 90
eval:
  suite: autoattack
