# @package _global_
defaults:
  - cifar10_trades
  - override /data: cifar100

recipe:
  source: >-
    Peng et al. 2023, Table 2. The settings are those of Zhang et al. 2019 (yaodongyu/TRADES).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 56.00, autoattack: 25.05, pgd20: 29.91}
    ra_resnet50_cifar: {clean: 56.29, autoattack: 25.83, pgd20: 31.87}
    wrn28_10: {clean: 55.21, autoattack: 25.47, pgd20: 29.34}
    ra_wrn28_10: {clean: 55.38, autoattack: 25.68, pgd20: 29.41}
  assumed: >-
    The settings and assumptions of cifar10_trades, unchanged.
