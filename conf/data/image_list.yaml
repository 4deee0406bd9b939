_target_: lightning_modules.data.read_image_list
root: null
labels: labels.csv
size: 224
channels: 3
bits: null
resize: 256
interpolation: bilinear
