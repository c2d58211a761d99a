"""What the keys of TRL, axolotl and unsloth mean here, or what to write in their place."""

from typing import Any


def _each(table: dict[str, Any]) -> dict[str, Any]:
    """Names that share an entry are written with spaces between them."""
    return {name: entry for names, entry in table.items() for name in names.split()}


RENAMED: dict[str, str] = _each(
    {
        "base_model model_name model_name_or_path": "model",
        "dataset_name": "data",
        "output_dir": "adapter_path",
        "num_epochs num_train_epochs n_epochs": "epochs",
        "per_device_train_batch_size micro_batch_size train_batch_size": "batch_size",
        "gradient_accumulation_steps": "grad_accumulation_steps",
        "sequence_len max_length max_seq_len cutoff_len": "max_seq_length",
        "lr": "learning_rate",
        "lr_scheduler_type lr_scheduler": "lr_schedule",
        "optim": "optimizer",
        "gradient_checkpointing use_gradient_checkpointing": "grad_checkpoint",
        "neftune_noise_alpha": "neftune_alpha",
        "val_set_size": "valid_fraction",
        "random_state": "seed",
        "dataset_text_field": "text_feature",
        "chat_template_path": "chat_template",
        "sample_packing": "packing",
        "adapter finetuning_type": "fine_tune_type",
        "rl": "objective",
        "dpo_beta rl_beta orpo_alpha": "beta",
        "wandb_project": "project_name",
        "lora_layers": "num_layers",
        "reward_funcs": "rewards",
        "teacher_model teacher_model_name_or_path": "teacher",
    }
)

IN_LORA_PARAMETERS: dict[str, str] = _each(
    {
        "r lora_r lora_rank": "rank",
        "alpha lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "target_modules lora_target_modules": "keys",
    }
)

# Other trainers count updates, while these settings count batches.
IN_UPDATES = {
    "max_steps": "iters",
    "save_steps": "save_every",
    "eval_steps": "steps_per_eval",
    "logging_steps": "steps_per_report",
}

# With grpo, these count completions, while batch_size counts prompts.
IN_COMPLETIONS = ("per_device_train_batch_size", "micro_batch_size")

# A switch sets the key to the first value when it is on, and to the second, if any, when off.
SWITCHES: dict[str, tuple[str, Any, Any]] = _each(
    {
        "use_dora peft_use_dora": ("fine_tune_type", "dora", None),
        "full_finetuning": ("fine_tune_type", "full", None),
        "use_peft": ("fine_tune_type", None, "full"),
        "assistant_only_loss train_on_responses_only": ("train_on", "assistant", None),
        "completion_only_loss": ("train_on", "last", "all"),
        "train_on_inputs": ("train_on", "all", "assistant"),
        "overwrite_output_dir": ("overwrite", True, None),
    }
)

VALUES: dict[str, dict[str, Any]] = {
    "optimizer": _each(
        {
            "adamw_torch adamw_torch_fused adamw_hf adamw_8bit adamw_bnb_8bit": "adamw",
            "paged_adamw_8bit paged_adamw_32bit": "adamw",
        }
    ),
    "lr_schedule": {"constant_with_warmup": "constant"},
    "grad_checkpoint": {"unsloth": True},
}

# Ignoring one of these would train something else than what was asked, so it is refused when on.
REFUSED: dict[str, str] = _each(
    {
        "load_in_4bit load_in_8bit quantization_bit quantization_config": (
            "Write q_bits: 4 (or 8) in its place, or name a quantized model, such as one of"
            " mlx-community's."
        ),
        "datasets dataset": "Write data: PATH, or a list of paths. The rows' format is detected.",
        "test_datasets eval_dataset": "Put the rows in valid.jsonl, in the folder that data names.",
        "use_rslora peft_use_rslora": (
            "Write lora_parameters: {scale: S}, where S is alpha over the square root of the rank."
        ),
        "adam_beta1 adam_beta2": "Write optimizer_config: {adamw: {betas: [0.9, 0.999]}}.",
        "adam_epsilon": "Write optimizer_config: {adamw: {eps: 1e-8}}.",
        "lr_scheduler_kwargs cosine_min_lr_ratio": (
            "Write lr_schedule: {name: cosine_decay, arguments: [RATE, UPDATES, FINAL_RATE]}."
        ),
        "resume_from_checkpoint auto_resume_from_checkpoints": (
            "Write resume: true, which continues the run in adapter_path."
        ),
        "lora_model_dir": "Write resume_adapter_file: PATH.",
        "modules_to_save lora_modules_to_save": (
            "Only adapters train. Name such a layer in lora_parameters.keys to give it one."
        ),
    }
)

# These do not change what is learned, so a notice is enough.
NEEDLESS: dict[str, str] = _each(
    {
        "bf16 fp16 tf32 dtype torch_dtype": "The model trains in the type that it is stored in.",
        "flash_attention attn_implementation xformers_attention sdp_attention use_liger_kernel": (
            "MLX chooses the kernels."
        ),
        "gradient_checkpointing_kwargs": "The plan decides what is recomputed.",
        "per_device_eval_batch_size eval_batch_size": "Validation uses batch_size.",
        "eval_strategy evaluation_strategy evals_per_epoch": "Write steps_per_eval: N.",
        "save_strategy saves_per_epoch": "Write save_every: N.",
        "load_best_model_at_end": "The best adapter is always kept, in the run's folder best.",
        "lora_target_linear": "Every linear layer gets an adapter, unless keys are given.",
    }
)

NAMES = {*RENAMED, *IN_LORA_PARAMETERS, *IN_UPDATES, *SWITCHES, *REFUSED, *NEEDLESS}
