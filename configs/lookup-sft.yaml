# Teach a 135M model the form of a tool call, ahead of lookup-grpo.yaml. Run it from the checkout.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/lookup/calls
chat_template: examples/lookup/short.jinja # The model's own template leaves tools out.
adapter_path: adapters/lookup-sft

iters: 30
batch_size: 4
learning_rate: 2.0e-4
lr_schedule: cosine
warmup_steps: 3
steps_per_report: 10
