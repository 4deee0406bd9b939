name: muon  # For the hidden convolutions and linear layers. AdamW trains the rest.
lr: 0.02
momentum: 0.9
nesterov: true
beta2: 0.95
weight_decay: 0.05
decay_on: weights
layer_decay: null
args:
  adamw_lr_scale: 0.5  # AdamW's rate, as a multiple of lr.
