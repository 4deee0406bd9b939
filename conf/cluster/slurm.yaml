# @package _global_
# One Slurm job for each run of a multirun. Needs the extra `slurm`.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    nodes: 1
    tasks_per_node: 1
    gpus_per_node: 1
    cpus_per_task: 8
    mem_per_cpu: ${unless_set:3G,${.mem_gb},${.mem_per_gpu}}  # Slurm takes only one of the three.
    setup: [export SLURM_KILL_BAD_EXIT=1]  # One dead rank ends the job.
    timeout_min: 1440
    max_num_timeout: 50  # Requeue this often; each time, the run goes on from its last checkpoint.
