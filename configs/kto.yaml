# Teach a 135M base model metric units, from good and bad answers. Run it from the checkout.
model: HuggingFaceTB/SmolLM2-135M
data: examples/feedback/data
adapter_path: adapters/kto

objective: kto
beta: 0.1

iters: 20
batch_size: 8
learning_rate: 2.0e-5
steps_per_report: 5
steps_per_eval: 10
