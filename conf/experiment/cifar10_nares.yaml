# @package _global_
defaults:
  - override /data: cifar10
  - override /method: sat
  - override /optimizer: sgd
  - override /schedule: step

recipe:
  source: >-
    NARes (Zheng et al.), appendix B.1 and Table 3, with the settings in ZaberKo/NARes-Train.
  published:  # Per cent. These are the authors' figures, not ours.
    wrn28_10: {clean: 87.12, pgd20: 54.58, cw40: 52.98, aa_compact: 50.09}
    wrn34_10: {clean: 86.54, pgd20: 54.84, cw40: 52.98, aa_compact: 50.22}
    wrn34_12: {clean: 86.85, pgd20: 55.17, cw40: 53.45, aa_compact: 50.52}
    wrn70_16: {clean: 87.22, pgd20: 56.29, cw40: 54.86, aa_compact: 52.25}
  eps: 8/255
  assumed: >-
    NARes does not normalise its input, which is model.mean=[0] model.std=[1]. It trains in mixed
    precision, as we do where the device has bfloat16.
    We clip the Gaussian start to the budget, and spare the last BatchNorm from weight decay too.

eps: 8/255
method:
  steps: 7
  step_ratio: 0.25
  start: gaussian
  start_std: 2/255
  batchnorm: eval
data:
  drop_last: true
  cifar10_1: ${data.root}
optimizer:
  lr: 0.1
  weight_decay: 5.0e-4
schedule:
  milestones: [0.75, 0.9]
validation:
  steps: 40
  loss: cw
  step_ratio: 0.1
trainer:
  precision: auto
  max_epochs: 100
  gradient_clip_val: 5.0
eval:
  suite: nares
