_target_: lightning_modules.data.read_tiny_imagenet
root: data
download: false
url: null
checksum: null
crop_padding: 4
flip: true
halve_val: true
