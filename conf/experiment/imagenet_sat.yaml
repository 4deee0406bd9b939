# @package _global_
defaults:
  - override /data: imagenet
  - override /method: sat
  - override /schedule: step

recipe:
  source: >-
    Peng et al. 2023, Table 3, with the settings in poloclub/robust-principles.
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50: {clean: 63.87, autoattack: 34.96, pgd100: 38.96}
    ra_resnet50: {clean: 70.17, autoattack: 44.14, pgd100: 47.77}
    resnet101: {clean: 67.06, autoattack: 39.78, pgd100: 43.17}
    ra_resnet101: {clean: 71.88, autoattack: 46.26, pgd100: 49.30}
    wrn101_2: {clean: 69.30, autoattack: 42.00, pgd100: 45.27}
    ra_wrn101_2: {clean: 73.44, autoattack: 48.94, pgd100: 51.03}
  assumed: >-
    We choose the checkpoint on held-out training images. The published AutoAttack figures are on 5,000
    images; for RobustBench's, give data.test_list.

eps: 4/255
method:
  steps: 3
  step_ratio: 0.6667
  batchnorm: train
data:
  batch_size: 512
optimizer:
  lr: 0.1
  weight_decay: 1.0e-4
schedule:
  milestones: [0.3, 0.6, 0.9]
trainer:
  max_epochs: 100
eval:
  samples: 5000
