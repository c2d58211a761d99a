# Teach a 256M vision model to sort parts by their pictures. Run it from the checkout, after
# python -m examples.pictures.generate
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: examples/pictures/data
adapter_path: adapters/vision

image_processor_kwargs: {do_image_splitting: false} # One crop of 64 tokens, in place of 17 crops.

epochs: 4
learning_rate: 2.0e-4
lr_schedule: cosine
warmup_ratio: 0.05
max_grad_norm: 1.0
steps_per_eval: 24
sample_prompts: 3
sample_max_tokens: 12
