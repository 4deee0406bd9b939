# Needs the extra `tensorboard`. Any other Lightning logger is named in the same way.
_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard  # A folder in the run's.
version: ''  # A resumed run goes on in the same folder.
default_hp_metric: false
