# @package _global_
defaults:
  - override /data: cifar10
  - override /method: trades
  - override /optimizer: sgd
  - override /schedule: cosine

recipe:
  source: >-
    Peng et al. 2023, Table 2, Diff. 1M. The settings are those of Wang et al. 2023
    (wzekai99/DM-Improves-AT).
  published:  # Per cent. These are the authors' figures, not ours.
    wrn28_10: {clean: 90.61, autoattack: 61.66, pgd20: 66.43}
    ra_wrn28_10: {clean: 91.32, autoattack: 65.11, pgd20: 68.93}
    wrn34_12: {clean: 91.11, autoattack: 62.83, pgd20: 67.53}
    ra_wrn34_12: {clean: 91.75, autoattack: 65.71, pgd20: 69.67}
    wrn70_16: {clean: 91.82, autoattack: 65.02, pgd20: 69.10}
    ra_wrn70_16: {clean: 92.16, autoattack: 66.33, pgd20: 70.37}
  eps: 8/255
  in_searches: [eval.suite=fast]
  assumed: >-
    The paper's CIFAR code was not released. It states 400 epochs at batch 512; the rest is Wang et al.'s
    example for 1M images. We hold out a stratified 1,024 images, not the first, and leave BatchNorm
    momentum to the model. Wang et al. give the baseline WRNs SiLU, which is model.activation=silu.

eps: 8/255
method:
  beta: 5.0
  steps: 10
  step_ratio: 0.25
  start: uniform
  batchnorm: batch
  label_smoothing: 0.1
data:
  batch_size: 512
  val_size: 1024
  generated: YOUR_GENERATED_IMAGES.npz
  generated_share: 0.7
optimizer:
  lr: 0.2
  momentum: 0.95
  nesterov: true
  weight_decay: 5.0e-4
  decay_on: all_but_norms
schedule:
  warmup: 0.025
  start: 0.04
  end: 4.0e-6
  momentum_dip: 0.1
  per_epoch: true
averaging:
  decay: 0.995
validation:
  steps: 40
  loss: cw
  step_ratio: 0.25
trainer:
  precision: auto
  max_epochs: 400
eval:
  suite: autoattack
