name: scaled_adamw  # For trained weights. Each weight's rate is multiplied by the length of its filters.
lr: null  # 0.002 for a network with BatchNorm, and otherwise 0.0002.
momentum: 0.9
beta2: 0.95
weight_decay: 0.05
decay_on: weights
layer_decay: null
args: null
