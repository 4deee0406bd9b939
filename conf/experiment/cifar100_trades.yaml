# @package _global_
defaults:
  - cifar10_trades
  - override /data: cifar100

recipe:
  source: >-
    Peng et al. 2023, Tables 2 and 6. The settings are those of Zhang et al. 2019 (yaodongyu/TRADES).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 56.00, autoattack: 25.05, pgd20: 29.91}
    ra_resnet50_cifar: {clean: 56.29, autoattack: 25.83, pgd20: 31.87}
    wrn22_10: {clean: 55.48, autoattack: 23.50, pgd20: 29.60}
    ra_wrn22_10: {clean: 55.55, autoattack: 24.91, pgd20: 29.78}
    wrn28_10: {clean: 55.21, autoattack: 25.47, pgd20: 29.34}
    ra_wrn28_10: {clean: 55.38, autoattack: 25.68, pgd20: 29.41}
  statistics: {mean: [0.5071, 0.4865, 0.4409], std: [0.2673, 0.2564, 0.2762]}
  assumed: >-
    Those of cifar10_trades. TRADES has no code for CIFAR-100, so the rotation and the statistics are Rice
    et al.'s.

data:
  rotation: 15
