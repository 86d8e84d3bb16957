nprocs: 2
lr: 0.1
output_dir: ${hydra:runtime.output_dir}
