_target_: lightning_modules.methods.StepSchedule
milestones: [0.5, 0.75]  # Fractions of the run.
factor: 0.1
