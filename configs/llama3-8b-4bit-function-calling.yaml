# QLoRA on Llama 3 8B with function-calling chats. Point `data` at your own.
model: mlx-community/Meta-Llama-3-8B-Instruct-4bit
data: examples/function_calling/data
# Llama 3's own template has no place for tools or calls.
chat_template: examples/function_calling/llama3.jinja
mask_prompt: true
max_seq_length: 4096
adapter_path: adapters/llama3-8b-function-calling

grad_checkpoint: true
num_layers: -1
lora_parameters:
  rank: 16
  scale: 2.0
  dropout: 0.05

iters: 1000
batch_size: 2
grad_accumulation_steps: 4
optimizer: adamw
max_grad_norm: 1.0
lr_schedule: # Counted in updates, of which there are 250.
  name: cosine_decay
  arguments: [1.0e-4, 230, 1.0e-5]
  warmup: 20

steps_per_eval: 100
save_every: 100
