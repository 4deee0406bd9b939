name: wandb
project: ra-blocks
entity: null
group: null  # By default, the sweep's name.
tags: []
offline: false
