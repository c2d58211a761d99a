# Teach a 135M base model to answer requests with a function call. Run it from the checkout.
model: HuggingFaceTB/SmolLM2-135M
data: examples/function_calling/data
chat_template: examples/function_calling/plain.jinja
mask_prompt: true
adapter_path: adapters/function-calling

num_layers: 16
iters: 40
batch_size: 4
learning_rate: 2.0e-4
steps_per_report: 5
