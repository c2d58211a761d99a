model: model
data: data
adapter_path: run
objective: grpo
num_generations: 3
num_iterations: 2
max_completion_length: 5
beta: 0.1
iters: 4
batch_size: 2
learning_rate: 1.0e-2
lora_parameters: {rank: 1, keys: [mlp.up_proj]}
