_target_: lightning_modules.data.read_svhn
root: data
download: false
