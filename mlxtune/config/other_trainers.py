"""What the keys of other trainers mean here, or what to write in their place.

They are those of TRL, axolotl, unsloth, LLaMA-Factory, ms-swift and mlx-lm-lora.
"""

from typing import Any

from mlxtune.config.methods import METHOD_KEYS


def _each(table: dict[str, Any]) -> dict[str, Any]:
    """Give each name its own entry, in a table whose keys are names with spaces between them."""
    return {name: entry for names, entry in table.items() for name in names.split()}


RENAMED: dict[str, str] = _each(
    {
        "base_model model_name model_name_or_path": "model",
        "model_revision": "revision",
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
        "adapter finetuning_type train_type tuner_type": "fine_tune_type",
        "dpo_beta rl_beta orpo_alpha pref_beta": "beta",
        "dpo_loss_type dpo_cpo_loss_type grpo_loss_type": "loss_type",
        "kto_chosen_weight kto_desirable_weight": "desirable_weight",
        "kto_rejected_weight kto_undesirable_weight": "undesirable_weight",
        "group_size": "num_generations",
        "overlong_filter": "mask_truncated_completions",
        "wandb_project": "project_name",
        "lora_layers": "num_layers",
        "reward_funcs reward_functions": "rewards",
        "teacher_model teacher_model_name_or_path": "teacher",
    }
)

IN_LORA_PARAMETERS: dict[str, str] = _each(
    {
        "r lora_r lora_rank": "rank",
        "alpha lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "target_modules lora_target_modules lora_target": "keys",
    }
)

# Configs for mlx-lm have these beside the key that replaced them, which wins there too.
SUPERSEDED = ("lora_layers", "alpha", "lora_alpha")

# Other trainers count updates, while these settings count batches.
IN_UPDATES = {
    "max_steps": "iters",
    "save_steps": "save_every",
    "eval_steps": "steps_per_eval",
    "logging_steps": "steps_per_report",
}

# With grpo, these count completions, while batch_size counts prompts.
IN_COMPLETIONS = ("per_device_train_batch_size", "micro_batch_size")

# These count rounds of calls. The model speaks once more than that.
IN_ROUNDS_OF_CALLS = ("max_tool_calling_iterations",)

# A switch sets the key to the first value when it is on, and to the second, if any, when off.
SWITCHES: dict[str, tuple[str, Any, Any]] = _each(
    {
        "use_dora peft_use_dora": ("fine_tune_type", "dora", None),
        "full_finetuning": ("fine_tune_type", "full", None),
        "use_peft": ("fine_tune_type", None, "full"),
        "assistant_only_loss train_on_responses_only": ("train_on", "assistant", None),
        "completion_only_loss": ("train_on", "last", "all"),
        "train_on_inputs train_on_prompt": ("train_on", "all", "assistant"),
        "mask_history": ("train_on", "last", None),
        "overwrite_output_dir": ("overwrite", True, None),
    }
)

# Other trainers' names for the values of a setting.
VALUES: dict[str, dict[str, Any]] = {
    "optimizer": _each(
        {
            "adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused": "adamw_torch",
            "adamw_hf adamw_anyprecision torch.optim.adamw paged_adamw_32bit": "adamw_torch",
            "adamw_8bit adamw_bnb_8bit adamw_torch_8bit adamw_torch_4bit": "adamw_torch",
            "paged_adamw_8bit adamw_apex_fused": "adamw_torch",
        }
    ),
    "lr_schedule": {"constant_with_warmup": "constant"},
    "grad_checkpoint": {"unsloth": True},
}

# These matter only under an objective that samples.
OF_SAMPLING = ("min_p", "repetition_penalty", "generation_kwargs")

_PLAIN_DPO = "Remove it to train with DPO's plain sigmoid loss, which is the only one."
_PLAIN_GRPO = "Remove it. GRPO varies by loss_type, scale_rewards, epsilon, epsilon_high and beta."

# Ignoring one of these would train something else than what was asked, so it is refused when on.
REFUSED: dict[str, str] = _each(
    {
        "load_in_4bit load_in_8bit quantization_bit quantization_config quant_bits": (
            "Write q_bits: 4 (or 8) in its place, or name a quantized model, such as one of"
            " mlx-community's."
        ),
        "load_in_4bits load_in_6bits load_in_8bits": "Write q_bits: 4 (or 6, or 8) in its place.",
        "datasets dataset": "Write data: PATH, or a list of paths. The rows' format is detected.",
        "test_datasets eval_dataset": "Put the rows in valid.jsonl, in the folder that data names.",
        "use_rslora peft_use_rslora": (
            "Write lora_parameters: {scale: S}, where S is alpha over the square root of the rank."
        ),
        "optim_args": "Write the arguments in optimizer_config, under the optimizer's name.",
        "lr_scheduler_kwargs cosine_min_lr_ratio": (
            "Write lr_schedule: {name: cosine_decay, arguments: [RATE, UPDATES, FINAL_RATE]}."
        ),
        "resume_from_checkpoint auto_resume_from_checkpoints": (
            "Write resume: true, which continues the run in adapter_path."
        ),
        "lora_model_dir adapter_name_or_path adapters": "Write resume_adapter_file: PATH.",
        "modules_to_save lora_modules_to_save additional_target lora_target_parameters": (
            "Only adapters train. Name such a layer in lora_parameters.keys to give it one."
        ),
        "layers_to_transform peft_layers_to_transform unfrozen_parameters": (
            "Write num_layers: N, which counts blocks from the last, and lora_parameters.keys."
        ),
        "loraplus_lr_ratio lorap_lr_ratio pissa_init relora_steps use_llama_pro": (
            "Remove it to train plain LoRA, or write fine_tune_type: dora."
        ),
        "use_galore use_apollo use_badam use_adam_mini use_muon": (
            "Remove it, and write optimizer with adam, adamw, adamw_torch, muon, sgd or adafactor."
        ),
        "eos_token": (
            "Remove it. A chat ends in its template's marker, and a text in the model's end token."
        ),
        "truncation_mode": "Remove it. A long row keeps its start, up to max_seq_length.",
        "roles_to_train loss_scale": "Write train_on with all, assistant or last.",
        "label_smoothing label_smoothing_factor dpo_label_smoothing": (
            "Remove it to train without smoothing."
        ),
        "use_dft_loss enable_dft_loss use_dynamic_finetuning": (
            "Remove it to train on the cross-entropy, or write the loss as an Objective in Python."
        ),
        "router_aux_loss_coef moe_aux_loss_coef": "Remove it. No loss balances the experts.",
        "pref_loss": "Write sigmoid for DPO, orpo or simpo. There are no other losses for pairs.",
        "cpo_alpha": "Remove it for SimPO as in its paper, which has no supervised term.",
        "rpo_alpha pref_ftx": (
            "Remove it for plain DPO, or write objective: orpo, which has a supervised term."
        ),
        "loss_weights pref_bco_weight ld_alpha f_divergence_type reference_free": _PLAIN_DPO,
        "use_weighting dpo_use_weighting dpo_norm_loss": _PLAIN_DPO,
        "reward_scaling": "Remove it. ORPO's odds ratio is weighted by beta alone.",
        "sync_ref_model": "Remove it. The reference stays the model that the run starts from.",
        "ref_model ref_model_adapters ref_adapters reference_model_path": (
            "Remove it. The reference is the model that the run starts from, with the adapter in"
            " resume_adapter_file if there is one."
        ),
        "reward_model reward_model_name_or_path process_reward_model reward_functions_file judge": (
            "Write objective: grpo and rewards: FILE.py:FUNCTION, with a function that scores."
        ),
        "delta top_entropy_quantile entropy_coef use_adaptive_entropy": _PLAIN_GRPO,
        "off_policy_mask_threshold multi_objective_aggregation": _PLAIN_GRPO,
        "advantage_estimator kl_in_reward dynamic_sample": _PLAIN_GRPO,
        " ".join(OF_SAMPLING): "Remove it. Sampling has only temperature, top_p and top_k.",
        "environment_factory rollout_func multi_turn_scheduler gym_env": (
            "Write environment: FILE.py:CLASS, or pass environment_factory to train in Python."
        ),
        "kd_trainer seq_kd": "Write objective: distill and teacher: MODEL.",
        "lmbda": "Write on_policy: true for 1, or remove it for 0. The two cannot be mixed.",
        "sft_alpha kd_ce_alpha": "Write sft_weight, the cross-entropy's share of the loss.",
    }
)

# A refused key is accepted when it is off. These are off at the values given here, and only then.
OFF: dict[str, tuple[Any, ...]] = _each(
    {
        "truncation_mode": ("keep_start",),
        "roles_to_train": (["assistant"],),
        "loss_scale": ("default",),
        "pref_loss": ("sigmoid",),
        "f_divergence_type": ("reverse_kl",),
        "loss_weights": ([1], []),
        "ld_alpha reward_scaling top_entropy_quantile repetition_penalty": (1,),
        "loraplus_lr_ratio lorap_lr_ratio": (0, 1),
        "multi_objective_aggregation": ("sum_then_normalize",),
        "advantage_estimator": ("grpo",),
        "off_policy_mask_threshold": (),
        "delta": (50,),  # In mlx-lm-lora this default belongs to a loss that is refused.
    }
)

# Transformers' arguments for Adam, with their defaults, which are also those of every Adam here.
ADAM = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}

# These do not change what is learned, so a notice is enough.
NEEDLESS: dict[str, str] = _each(
    {
        "bf16 fp16 tf32 dtype torch_dtype": "The model trains in the type that it is stored in.",
        "flash_attention attn_implementation xformers_attention sdp_attention use_liger_kernel": (
            "MLX chooses the kernels."
        ),
        "gradient_checkpointing_kwargs": "The plan decides what is recomputed.",
        "per_device_eval_batch_size eval_batch_size eval_accumulation_steps": (
            "Validation uses batch_size."
        ),
        "eval_strategy evaluation_strategy evals_per_epoch": "Write steps_per_eval: N.",
        "save_strategy saves_per_epoch": "Write save_every: N.",
        "load_best_model_at_end": "The best adapter is always kept, in the run's folder best.",
        "num_generations_eval": "Only num_generations is read.",
        "steps_per_generation generation_batch_size": (
            "Each update samples its own completions, unless num_iterations reuses them."
        ),
        "lora_target_linear": "Every linear layer gets an adapter, unless keys are given.",
    }
)

NAMES = {
    *RENAMED,
    *IN_LORA_PARAMETERS,
    *IN_UPDATES,
    *IN_ROUNDS_OF_CALLS,
    *SWITCHES,
    *REFUSED,
    *NEEDLESS,
    *ADAM,
    *METHOD_KEYS,
}
"""Every key of another trainer that is known here."""
