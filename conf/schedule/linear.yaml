# Up for a tenth of the run, and then down to zero.
_target_: lightning_modules.methods.CyclicSchedule
knots: [[0, 0.05], [0.1, 1], [1, 0]]
momentum_dip: 0.0
