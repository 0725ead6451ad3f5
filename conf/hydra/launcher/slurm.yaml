# Submits a job, or a sweep as an array, through submitit; see docs/sweeps.md. Also takes partition,
# account, qos, constraint, mem_gb and array_parallelism (256).
defaults: [submitit_slurm, _self_]

nodes: ${oc.select:trainer.num_nodes,1} # nodes per job; set trainer.num_nodes instead
tasks_per_node: ${oc.select:trainer.devices,1} # ranks per node; set trainer.devices instead
gpus_per_node: null # null is one per task, if the partition has GPUs and trainer.accelerator allows them
cpus_per_task: 4 # cores per rank; up to 3 load batches if the GPU cannot hold the data
timeout_min: 240 # time limit per job, in minutes
max_num_timeout: 20 # maximum number of requeues after a timeout
setup: [export SLURM_KILL_BAD_EXIT=1] # shell commands to run first; the default ends all ranks when one fails
