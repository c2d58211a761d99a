# Teach a 135M model to answer with just the year, by rewards. Run it from the checkout.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/rewards/data
adapter_path: adapters/grpo

objective: grpo
rewards: [exact, "examples/rewards/closeness.py:closeness"]
num_generations: 8
max_completion_length: 12

iters: 20
batch_size: 4 # This counts prompts, so a batch has 32 completions.
learning_rate: 1.0e-4
lr_schedule: cosine
warmup_steps: 3
max_grad_norm: 1.0
steps_per_report: 5
steps_per_eval: 10
