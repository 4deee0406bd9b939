# @package _global_
defaults:
  - cifar10_sat
  - override /data: cifar100

recipe:
  source: >-
    Peng et al. 2023, Tables 2 and 6. The settings are those of Rice et al. 2020 (locuslab/robust_overfitting).
  published:  # Per cent. These are the authors' figures, not ours.
    resnet50_cifar: {clean: 55.86, autoattack: 23.78, pgd20: 27.48}
    ra_resnet50_cifar: {clean: 56.38, autoattack: 24.99, pgd20: 28.84}
    wrn22_10: {clean: 56.79, autoattack: 23.46, pgd20: 27.08}
    ra_wrn22_10: {clean: 57.34, autoattack: 24.27, pgd20: 28.64}
    wrn28_10: {clean: 60.49, autoattack: 23.64, pgd20: 27.47}
    ra_wrn28_10: {clean: 59.09, autoattack: 25.14, pgd20: 29.27}
    wrn34_12: {clean: 59.08, autoattack: 23.69, pgd20: 27.05}
    ra_wrn34_12: {clean: 59.46, autoattack: 25.18, pgd20: 29.49}
    wrn70_16: {clean: 60.26, autoattack: 23.99, pgd20: 27.05}
    ra_wrn70_16: {clean: 60.42, autoattack: 25.17, pgd20: 29.46}
  published_variants: null
  statistics: {mean: [0.5071, 0.4865, 0.4409], std: [0.2673, 0.2564, 0.2762]}
  assumed: >-
    Those of cifar10_sat. The rotation, the padding with zeros and the statistics are Rice et al.'s for
    CIFAR-100.

data:
  rotation: 15
  pad_mode: zeros
