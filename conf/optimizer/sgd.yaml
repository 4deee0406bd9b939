name: sgd
lr: 0.1
momentum: 0.9
nesterov: false
weight_decay: 5.0e-4
decay_on: weights  # Or all_but_norms, or all.
