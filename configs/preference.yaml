# Teach a 135M base model to prefer metric units. Run it from the checkout.
model: HuggingFaceTB/SmolLM2-135M
data: examples/preference/data
adapter_path: adapters/preference

objective: dpo # Or orpo, which also learns the chosen text. For simpo, leave out beta.
beta: 0.1

iters: 20
batch_size: 4
learning_rate: 2.0e-5
steps_per_report: 5
steps_per_eval: 10
