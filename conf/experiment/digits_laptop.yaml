# @package _global_
defaults:
  - override /data: digits
  - override /method: fast_at

recipe:
  source: Our own. Each run takes seconds on a CPU.
  published: null
  assumed: null

eps: 0.1
trainer:
  max_epochs: 6
