# @package _global_
defaults:
  - cifar10_mart
  - override /data: cifar100

recipe:
  source: >-
    Peng et al. 2023, Table 2. The settings are the WRN ones of Wang et al. 2020 (YisenWang/MART).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 53.18, autoattack: 25.35, pgd20: 30.79}
    ra_resnet50_cifar: {clean: 53.68, autoattack: 26.97, pgd20: 32.81}
    wrn28_10: {clean: 51.31, autoattack: 25.78, pgd20: 30.06}
    ra_wrn28_10: {clean: 51.61, autoattack: 26.11, pgd20: 30.82}
  statistics: {mean: [0.5071, 0.4865, 0.4409], std: [0.2673, 0.2564, 0.2762]}
  assumed: >-
    Those of cifar10_mart. MART has no code for CIFAR-100, so the rotation and the statistics are Rice
    et al.'s.

data:
  rotation: 15
