_target_: lightning_modules.Distill
teacher: null  # A run, checkpoint or name of robust weights. null takes the run's own weight average.
teacher_weight: 0.5
temperature: 1.0
steps: null  # 1 under Linf, and otherwise 3.
batchnorm: train
