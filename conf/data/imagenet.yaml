_target_: lightning_modules.data.read_imagenet
root: null
size: 224
resize: 256
interpolation: bilinear
train_list: null
test_list: null
val_size: 0.004  # 5,125 of the 1,281,167 training images.
resized_crop: true
flip: true
color_jitter: 0.1
lighting: 0.05
