_target_: lightning_modules.data.read_cifar100
root: data
download: false
url: null
checksum: null
crop_padding: 4
flip: true
