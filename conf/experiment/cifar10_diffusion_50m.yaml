# @package _global_
defaults:
  - cifar10_diffusion_1m

recipe:
  source: >-
    Peng et al. 2023, Table 2, Diff. 50M. Its authors report 2,000 epochs in their repository.
  published:  # Per cent. These are the authors' figures, not ours.
    wrn70_16: {clean: 93.25, autoattack: 70.69, pgd20: 73.89}
    ra_wrn70_16: {clean: 93.27, autoattack: 71.07, pgd20: 75.28}
    wrn28_10: null
    ra_wrn28_10: null
    wrn34_12: null
    ra_wrn34_12: null
  assumed: >-
    Only the epochs are confirmed. The batch size and learning rate are the defaults of Wang et al.'s
    parser. The share of generated images, 0.8, is from second-hand accounts of their paper; their
    repository shows only the 0.7 of its example for 1M images. The rest is cifar10_diffusion_1m.

data:
  batch_size: 1024
  generated_share: 0.8
optimizer:
  lr: 0.4
trainer:
  max_epochs: 2000
