format_version: 1
data:
  batch_size: 32
  workers: null
  drop_last: false
  skip_unreadable: false
  val_size: 20
  train_size: 128
  split_seed: 0
  cifar10_1: null
  crop_padding: 1
  pad_mode: zeros
  flip: false
  rotation: 0
  resized_crop: false
  color_jitter: 0.0
  lighting: 0.0
  rand_augment: null
  idbh: null
  mixup: 0.0
  cutmix: 0.0
  transforms: null
  phases: []
  short_side: null
  cache: null
  generated: null
  generated_share: 0.7
  _target_: lightning_modules.data.read_digits
  size: 8
eps: 0.05
norm: Linf
seed: 0
output_dir: fgsm_pgi
init_from: null
extend_from: null
imports: []
scale: null
variant: null
method:
  label_smoothing: 0.0
  eps_warmup_epochs: 0
  awp_gamma: 0.0
  awp_start_epoch: 0
  _target_: lightning_modules.FGSMPGI
  consistency: 10.0
  momentum: 0.3
  reset_epochs: 40
  step_size: null
  step_ratio: 1.0
  batchnorm: batch
averaging:
  decay: null
  warmup: 0.025
speed:
  channels_last: auto
  compile: false
collapse:
  drop: 0.2
  samples: 64
validation:
  steps: 1
  loss: ce
  step_ratio: null
eval:
  suite: pgd
  eps: 0.05
  norm: Linf
  split: test
  samples: 20
  batch_size: 128
  options: null
  also: null
saving:
  every_minutes: 10
  every_steps: null
callbacks: null
recipe: null
model:
  kind: preset
  name: ra_wrn_tiny
  depths:
  - 1
  - 1
  widths:
  - 4
  - 8
  block: basic
  groups: 1
  expansion: 4
  first_norm: true
  stem: cifar
  stem_width: 4
  stem_kernel: null
  stem_stride: null
  stem_activation: relu
  activation: silu
  omit_activations: []
  se_ratio: 4
  se_residual: false
  se_activation: relu
  padding: right_bottom
  bn_momentum: 0.1
  mean:
  - 0.4914
  - 0.4822
  - 0.4465
  std:
  - 0.2471
  - 0.2435
  - 0.2616
  block_args: null
  stem_args: null
  norm_layer: null
  first_stride: null
  final_norm: null
  drop_rate: 0.0
  drop_path_rate: 0.0
  params: null
  macs: null
  multiple: null
  retrofit: null
optimizer:
  name: muon
  lr: 0.04
  momentum: 0.9
  nesterov: true
  beta2: 0.95
  weight_decay: 0.05
  decay_on: weights
  layer_decay: null
  args: null
schedule:
  _target_: lightning_modules.methods.CyclicSchedule
  knots:
  - - 0
    - 0.05
  - - 0.1
    - 1
  - - 1
    - 0
  momentum_dip: 0.0
trainer:
  max_epochs: 3
  max_steps: -1
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32-true
  accumulate_grad_batches: 1
  gradient_clip_val: null
  sync_batchnorm: false
  deterministic: false
  check_val_every_n_epoch: 1
  limit_train_batches: null
  limit_val_batches: null
logger:
  name: csv
ablation: null
found:
  data:
    train: 0b2574b7
    val: a35b1f59
    test: 80d71b83
    generated: null
  network: null
  initial_weights: null
