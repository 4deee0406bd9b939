_target_: lightning_modules.data.read_digits
size: 8
batch_size: 64
