# @package _global_
defaults:
  - override /data: cifar10
  - override /method: sat
  - override /optimizer: sgd
  - override /schedule: step

recipe:
  source: >-
    Peng et al. 2023, Tables 2 and 6. The settings are those of Rice et al. 2020 (locuslab/robust_overfitting).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 84.05, autoattack: 49.97, pgd20: 54.37}
    ra_resnet50_cifar: {clean: 84.91, autoattack: 50.94, pgd20: 55.19}
    wrn22_10: {clean: 83.82, autoattack: 48.38, pgd20: 52.64}
    ra_wrn22_10: {clean: 84.27, autoattack: 51.30, pgd20: 55.42}
    wrn28_10: {clean: 85.44, autoattack: 48.45, pgd20: 53.13}
    ra_wrn28_10: {clean: 85.52, autoattack: 51.96, pgd20: 56.22}
    wrn34_12: {clean: 85.92, autoattack: 49.35, pgd20: 53.05}
    ra_wrn34_12: {clean: 86.50, autoattack: 51.78, pgd20: 56.04}
    wrn70_16: {clean: 86.26, autoattack: 50.19, pgd20: 53.74}
    ra_wrn70_16: {clean: 86.72, autoattack: 52.13, pgd20: 56.49}
  published_variants:
    wrn22_10:
      se_ratio:  # Table 5
        baseline: {clean: 83.82, autoattack: 48.38, pgd20: 52.64}
        r2: {clean: 86.95, autoattack: 49.14, pgd20: 53.48}
        r4: {clean: 86.75, autoattack: 49.13, pgd20: 53.52}
        r8: {clean: 86.48, autoattack: 49.11, pgd20: 53.39}
        r16: {clean: 84.97, autoattack: 48.89, pgd20: 53.04}
        r32: {clean: 83.61, autoattack: 48.20, pgd20: 52.24}
        r64: {clean: 82.90, autoattack: 47.44, pgd20: 51.43}
  eps: 8/255
  in_searches: [eval.suite=fast]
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
  precision: auto
  max_epochs: 200
eval:
  suite: autoattack
