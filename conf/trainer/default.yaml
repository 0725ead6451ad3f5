accelerator: auto # auto, cpu or gpu; auto uses a GPU if available
devices: 1 # devices per node: a count, a list or auto; under srun, 1 uses the allocation
num_nodes: 1 # number of nodes; under srun, 1 uses the allocation
precision: auto # auto, 32-true, bf16-mixed or 16-mixed; auto is bf16-mixed if the model and hardware benefit, else 32-true
