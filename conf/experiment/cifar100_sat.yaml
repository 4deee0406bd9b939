# @package _global_
defaults:
  - cifar10_sat
  - override /data: cifar100

recipe:
  source: >-
    Peng et al. 2023, Table 2. The settings are those of Rice et al. 2020 (locuslab/robust_overfitting).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 55.86, autoattack: 23.78, pgd20: 27.48}
    ra_resnet50_cifar: {clean: 56.38, autoattack: 24.99, pgd20: 28.84}
    wrn28_10: {clean: 60.49, autoattack: 23.64, pgd20: 27.47}
    ra_wrn28_10: {clean: 59.09, autoattack: 25.14, pgd20: 29.27}
    wrn34_12: {clean: 59.08, autoattack: 23.69, pgd20: 27.05}
    ra_wrn34_12: {clean: 59.46, autoattack: 25.18, pgd20: 29.49}
    wrn70_16: {clean: 60.26, autoattack: 23.99, pgd20: 27.05}
    ra_wrn70_16: {clean: 60.42, autoattack: 25.17, pgd20: 29.46}
  assumed: >-
    The settings and assumptions of cifar10_sat, unchanged.
