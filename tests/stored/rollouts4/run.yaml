model: model
data: data.jsonl
adapter_path: run
batch_size: 2
learning_rate: 0.01
lora_parameters:
  rank: 1
  keys:
  - mlp.up_proj
objective: grpo
chat_template: none
valid_fraction: 0
num_generations: 3
num_iterations: 2
grad_accumulation_steps: 2
max_completion_length: 5
beta: 0.1
iters: 4
