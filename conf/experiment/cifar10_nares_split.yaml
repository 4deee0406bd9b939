# @package _global_
defaults:
  - cifar10_nares

recipe:
  source: NARes (Zheng et al.), appendix B.3. It validates on 10,000 held-out training images, not on CIFAR-10.1.
  published: null
  assumed: >-
    The paper plots its results and gives no figures. Its split is not published, and ours is stratified
    and seeded. The rest is cifar10_nares.

data:
  cifar10_1: null
  val_size: 10000
