# Needs the extra `tensorboard`. Any other Lightning logger is named in the same way.
_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard  # The subfolder of the run that it writes to.
version: ''  # A resumed run goes on in the same folder.
default_hp_metric: false
