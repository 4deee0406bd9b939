# Passed to Lightning's Trainer. Add others as +trainer.NAME=VALUE.
max_epochs: 20  # null is enough for max_steps, or else as many as show about 50,000 images, from 1 to 15.
max_steps: -1
accelerator: auto
devices: 1
num_nodes: 1
precision: 32-true  # Or bf16-mixed, 16-mixed, or auto, which is bf16-mixed where the device has bf16.
accumulate_grad_batches: 1  # Divides the global batch; it does not multiply it.
gradient_clip_val: null
sync_batchnorm: false
deterministic: false
check_val_every_n_epoch: 1
limit_train_batches: null
limit_val_batches: null
