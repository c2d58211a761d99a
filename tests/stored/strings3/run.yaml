model: model
data: data.jsonl
adapter_path: run
valid_fraction: 0.25
iters: 8
batch_size: 2
learning_rate: 0.01
lora_parameters:
  rank: 1
  keys: [mlp.up_proj]
  dropout: 0.2
objective: dpo
