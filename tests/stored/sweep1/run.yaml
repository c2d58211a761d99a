model: model
data: data
adapter_path: run
iters: 8
batch_size: 2
grad_accumulation_steps: 2
learning_rate: 1.0e-2
lora_parameters: {rank: 1, keys: [mlp.up_proj]}
