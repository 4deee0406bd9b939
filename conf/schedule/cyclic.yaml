_target_: lightning_modules.methods.CyclicSchedule
knots: [[0, 0], [0.5, 1], [1, 0]]  # [fraction of the run, factor on the learning rate]
momentum_dip: 0.1
