# @package _global_
defaults:
  - override /data: cifar10
  - override /method: fgsm_pgi
  - override /optimizer: sgd
  - override /schedule: cosine

recipe:
  source: >-
    FGSM-PGI (Jia et al. 2022), with the settings of the FastAT Benchmark (fzjcdt/FastAT_Benchmark).
  published:  # Per cent, as the mean of three seeds. These are the benchmark's figures, not ours.
    resnet18_cifar: {clean: 79.72, autoattack: 49.89, pgd20: 55.91}
  eps: 8/255
  statistics: {mean: [0.0], std: [1.0]}
  in_searches: [eval.suite=fast]
  assumed: >-
    The benchmark averages all weights and BatchNorm statistics from the first update, and keeps the live or
    the averaged network, whichever validates better. Our average warms up, takes the live statistics and is
    always the one that is kept. It trains in float32, and we in bfloat16 where the device has it.

eps: 8/255
method:
  label_smoothing: 0.4
optimizer:
  lr: 0.1
  momentum: 0.95  # PyTorch's OneCycleLR replaces the benchmark's 0.9, and takes it down to 0.85 at the peak.
  weight_decay: 5.0e-4
  decay_on: all
schedule:
  warmup: 0.3
  start: 0.04
  end: 4.0e-6
  momentum_dip: 0.1
  per_epoch: true
averaging:
  decay: 0.9995
  warmup: 0.0
validation:
  steps: 10
  step_ratio: 0.25
trainer:
  precision: auto
  max_epochs: 100
eval:
  suite: autoattack
