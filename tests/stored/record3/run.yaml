model: model
data: data.jsonl
adapter_path: run
batch_size: 2
learning_rate: 0.01
lora_parameters:
  rank: 1
  keys:
  - mlp.up_proj
valid_fraction: 0.25
iters: 8
