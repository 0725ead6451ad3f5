# Runs a sweep's jobs in parallel on this machine.
defaults: [joblib, _self_]

n_jobs: -1 # concurrent jobs; -1 is one per trainer.devices GPUs, or one per core without GPUs
batch_size: 1 # jobs dispatched to a process at once
