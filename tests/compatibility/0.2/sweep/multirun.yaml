hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: sweep
    subdir: .
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir='sweep'
    - hydra.mode=MULTIRUN
    task:
    - method=fast_at
    - eps=0.05
    - data.train_size=400
    - data.val_size=20
    - trainer.max_epochs=2
    - eval.samples=20
    - trainer.accelerator=cpu
    - method=fgsm_pgi
    - data.train_size=64
    - eval.suite=pgd
    - model.depths=[1]
    - model.widths=[8]
    - model.activation=relu
    - model.se_ratio=null
    - model.retrofit=true
    - seed=0,1
    - output_dir='sweep'
  job:
    name: sweep
    chdir: false
    override_dirname: data.train_size=400,data.train_size=64,data.val_size=20,eps=0.05,eval.samples=20,eval.suite=pgd,method=fast_at,method=fgsm_pgi,model.activation=relu,model.depths=[1],model.retrofit=true,model.se_ratio=null,model.widths=[8],output_dir='sweep',seed=0,1,trainer.accelerator=cpu,trainer.max_epochs=2
    id: ???
    num: ???
    config_name: train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /tmp/tmpycgs_zhl
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: lightning_modules.conf
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      ablation: null
      experiment: null
      cluster: null
      callbacks: null
      logger: csv
      trainer: default
      schedule: _usual_
      optimizer: sgd
      method: fgsm_pgi
      model: ra_wrn_tiny
      data: digits
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
data:
  batch_size: 64
  workers: null
  drop_last: false
  skip_unreadable: false
  val_size: 20
  train_size: 64
  split_seed: 0
  cifar10_1: null
  crop_padding: 0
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
output_dir: sweep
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
  steps: 10
  loss: ce
  step_ratio: null
eval:
  suite: pgd
  eps: ${eps}
  norm: ${norm}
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
  widths:
  - 8
  block: basic
  groups: 1
  expansion: 4
  first_norm: true
  stem: cifar
  stem_width: 8
  stem_kernel: null
  stem_stride: null
  stem_activation: relu
  activation: relu
  omit_activations: []
  se_ratio: null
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
  retrofit: true
  _chosen_: ra_wrn_tiny
optimizer:
  name: sgd
  lr: 0.1
  momentum: 0.9
  nesterov: false
  weight_decay: 0.0005
  decay_on: weights
  layer_decay: null
  args: null
schedule:
  _target_: lightning_modules.methods.CosineSchedule
  warmup: 0.1
  start: 0.04
  end: 0.0
  momentum_dip: 0.0
  per_epoch: false
  _usual_: true
trainer:
  max_epochs: 2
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
