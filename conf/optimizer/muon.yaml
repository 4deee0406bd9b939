name: muon  # For the hidden convolutions and linear layers. AdamW takes all else.
lr: 0.04
momentum: 0.9
nesterov: true
beta2: 0.95
weight_decay: 0.05
decay_on: weights
layer_decay: null
args: null  # AdamW's rate is a quarter of lr, unless you set +optimizer.args.adamw_lr_scale.
