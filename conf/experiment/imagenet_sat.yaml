# @package _global_
defaults:
  - override /data: imagenet
  - override /method: sat
  - override /optimizer: sgd
  - override /schedule: step

recipe:
  source: >-
    Peng et al. 2023, Table 3, with the settings in poloclub/robust-principles.
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50: {clean: 63.87, autoattack: 34.96, pgd100_eps2: 52.15, pgd100: 38.96, pgd100_eps8: 15.83}
    ra_resnet50: {clean: 70.17, autoattack: 44.14, pgd100_eps2: 60.06, pgd100: 47.77, pgd100_eps8: 21.77}
    resnet101: {clean: 67.06, autoattack: 39.78, pgd100_eps2: 56.26, pgd100: 43.17, pgd100_eps8: 18.31}
    ra_resnet101: {clean: 71.88, autoattack: 46.26, pgd100_eps2: 61.89, pgd100: 49.30, pgd100_eps8: 23.01}
    wrn101_2: {clean: 69.30, autoattack: 42.00, pgd100_eps2: 58.71, pgd100: 45.27, pgd100_eps8: 19.95}
    ra_wrn101_2: {clean: 73.44, autoattack: 48.94, pgd100_eps2: 63.49, pgd100: 51.03, pgd100_eps8: 25.31}
  eps: 4/255
  in_searches: [eval.suite=fast, eval.samples=5000, eval.options=null, eval.also=null]
  assumed: >-
    We choose the checkpoint on held-out training images. The published AutoAttack figures are on 5,000
    images, and ours are a stratified sample; for RobustBench's, give `ra eval` its data.test_list.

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
  precision: auto
  max_epochs: 100
eval:
  suite: pgd
  options:
    pgd: {steps: 100, step_size: 1/255}
  also:
    pgd100_eps2: {suite: pgd, eps: 2/255}
    pgd100_eps8: {suite: pgd, eps: 8/255}
    autoattack: {suite: autoattack, samples: 5000}
