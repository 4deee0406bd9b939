# @package _global_
defaults:
  - cifar10_nares
  - override /data: tiny_imagenet

recipe:
  source: >-
    NARes (Zheng et al.), appendix A.7.
  published: null
  assumed: >-
    The paper plots its results and gives no figures. It calls the training similar to that on CIFAR-10, so
    we keep cifar10_nares. Its halving of the validation set is not published, and ours is seeded.

data:
  cifar10_1: null
