name: sgd  # Or any optimiser of torch or timm, such as lamb.
lr: 0.1
momentum: 0.9
nesterov: false
weight_decay: 5.0e-4
decay_on: weights  # Or all_but_norms, or all.
layer_decay: null
args: null  # The optimiser's other arguments, as in +optimizer.args.eps=1e-6
