# @package _global_
defaults:
  - override /data: cifar10
  - override /method: sat
  - override /schedule: step

recipe:
  source: >-
    Peng et al. 2023, Table 2. The settings are those of Rice et al. 2020 (locuslab/robust_overfitting).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 84.05, autoattack: 49.97, pgd20: 54.37}
    ra_resnet50_cifar: {clean: 84.91, autoattack: 50.94, pgd20: 55.19}
    wrn28_10: {clean: 85.44, autoattack: 48.45, pgd20: 53.13}
    ra_wrn28_10: {clean: 85.52, autoattack: 51.96, pgd20: 56.22}
    wrn34_12: {clean: 85.92, autoattack: 49.35, pgd20: 53.05}
    ra_wrn34_12: {clean: 86.50, autoattack: 51.78, pgd20: 56.04}
    wrn70_16: {clean: 86.26, autoattack: 50.19, pgd20: 53.74}
    ra_wrn70_16: {clean: 86.72, autoattack: 52.13, pgd20: 56.49}
  assumed: >-
    The paper's CIFAR code was not released. We take 200 epochs and PGD-10, spare norms and biases from
    weight decay as the paper advises, and choose the checkpoint on 1,000 held-out training images.

eps: 8/255
method:
  steps: 10
  step_ratio: 0.25
  batchnorm: train
data:
  pad_mode: reflect
optimizer:
  lr: 0.1
  weight_decay: 5.0e-4
schedule:
  milestones: [0.5, 0.75]
trainer:
  max_epochs: 200
