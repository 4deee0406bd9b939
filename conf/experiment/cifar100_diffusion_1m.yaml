# @package _global_
defaults:
  - cifar10_diffusion_1m
  - override /data: cifar100

recipe:
  source: >-
    Peng et al. 2023, Table 2, Diff. 1M. The settings are those of Wang et al. 2023
    (wzekai99/DM-Improves-AT).
  published:  # Per cent. These are the authors' figures, not ours.
    wrn28_10: {clean: 67.26, autoattack: 34.26, pgd20: 39.29}
    ra_wrn28_10: {clean: 69.03, autoattack: 37.24, pgd20: 41.59}
    wrn34_12: {clean: 68.40, autoattack: 35.67, pgd20: 40.33}
    ra_wrn34_12: {clean: 69.75, autoattack: 37.73, pgd20: 42.16}
    wrn70_16: {clean: 70.10, autoattack: 37.77, pgd20: 41.95}
    ra_wrn70_16: {clean: 70.25, autoattack: 38.73, pgd20: 42.61}
  statistics: {mean: [0.5071, 0.4865, 0.4409], std: [0.2673, 0.2564, 0.2762]}
  assumed: >-
    Those of cifar10_diffusion_1m. The rotation and the statistics are Wang et al.'s for CIFAR-100.

data:
  rotation: 15
