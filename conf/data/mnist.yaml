_target_: lightning_modules.data.read_mnist
root: data
download: false
