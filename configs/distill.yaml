# Have a 135M model answer more like one of 360M. Run it from the checkout.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/distillation/data
adapter_path: adapters/distill

objective: distill
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
on_policy: true # Leave this out to distill on rows that have answers, which is faster.
max_completion_length: 32

iters: 24
batch_size: 8
learning_rate: 1.0e-4
lr_schedule: cosine
steps_per_report: 4
steps_per_eval: 12
