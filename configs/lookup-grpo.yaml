# Teach a 135M model to answer with a lookup tool, by rewards. Run it from the checkout, after
# lookup-sft.yaml.
model: HuggingFaceTB/SmolLM2-135M-Instruct
resume_adapter_file: adapters/lookup-sft
data: examples/lookup/data
chat_template: examples/lookup/short.jinja
adapter_path: adapters/lookup-grpo

objective: grpo
tools: ["examples/lookup/parcels.py:lookup"]
rewards: [exact]
max_turns: 2 # One for the call, and one for the answer.
max_completion_length: 24
max_seq_length: 128
num_generations: 4

iters: 40
batch_size: 8 # This counts questions, so a batch has 32 episodes.
learning_rate: 2.0e-5 # At 1.0e-4, the model soon answers with the same place for every question.
warmup_steps: 3
max_grad_norm: 1.0
steps_per_report: 5
steps_per_eval: 40
