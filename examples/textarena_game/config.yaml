# Teach a 135M model TextArena's Guess The Number. Run it from the checkout.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/textarena_game/data
adapter_path: adapters/textarena

objective: grpo
environment: examples/textarena_game/game.py:Game
num_generations: 8
max_completion_length: 24
max_seq_length: 2048

iters: 50
batch_size: 2
learning_rate: 1.0e-4
max_grad_norm: 1.0
steps_per_report: 5
steps_per_eval: 25
