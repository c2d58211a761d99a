"""Every setting, with its type, default and meaning. Flags and the docs' table derive from here."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from mlxtune.config.values import (
    AutoOrNot,
    Batches,
    Bits,
    Budget,
    Count,
    Location,
    Names,
    Number,
    Prompts,
    Size,
    Whole,
    Wired,
)


def _setting(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


class _Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True
    )


class LoraParameters(_Settings):
    """The shape of the adapters, and the layers that get them."""

    rank: Count = 8
    scale: Number = 20.0
    dropout: Number = Field(0.0, ge=0, lt=1)
    keys: tuple[str, ...] | None = Field(None, min_length=1)


class Schedule(_Settings):
    """One of `mlx.optimizers.schedulers`, after a linear warm-up. Both count updates."""

    name: Literal["cosine_decay", "exponential_decay", "linear_schedule", "step_decay"]
    arguments: tuple[Number, ...] = Field(min_length=1)
    warmup: Whole = Field(0, ge=0)
    warmup_init: Number = Field(0.0, ge=0)


class Features(_Settings):
    """The names of a record's fields."""

    text_feature: str = "text"
    prompt_feature: str = "prompt"
    completion_feature: str = "completion"
    chat_feature: str = "messages"


class DataSet(_Settings):
    """One of several sets. `weight` is its share of the rows drawn."""

    path: Location = Field(min_length=1)
    weight: Annotated[Number, Field(gt=0, le=1e12)] | None = None


class HubSet(Features):
    """An entry of mlx-lm's `hf_dataset`. `config` has further arguments for `load_dataset`."""

    path: Location
    train_split: str = "train[:80%]"
    valid_split: str = "train[-10%:]"
    test_split: str | None = None
    config: dict[str, Any] = {}

    @property
    def features(self) -> Features:
        return _features(self)


def _features(settings: BaseModel) -> Features:
    return Features(**settings.model_dump(include=set(Features.model_fields)))


Data = Annotated[
    Annotated[Location, Field(min_length=1), Tag("")]
    | Annotated[tuple[DataSet, ...], Field(min_length=1), Tag("[]")],
    Discriminator(lambda value: "[]" if isinstance(value, list | tuple) else ""),
]

AnySchedule = Annotated[
    Annotated[Literal["cosine", "linear", "constant"], Tag("")] | Annotated[Schedule, Tag("{}")],
    Discriminator(lambda value: "{}" if isinstance(value, dict | Schedule) else ""),
]


# Not validated, since building the first validator would slow `--help` down.
_LORA, _FEATURES = LoraParameters.model_construct(), Features.model_construct()


class ModelSettings(_Settings):
    """Which model is loaded, and how."""

    model: Location = _setting("Qwen/Qwen3-0.6b", "A folder, or a name on the Hub.")
    trust_remote_code: bool = _setting(False, "Run code that comes with the model.")
    q_bits: Bits | None = _setting(
        None,
        "Quantize the model to so many bits as it loads. 4 is usual. Its files stay as they are.",
    )
    cpu_float32: bool = _setting(
        True, "On the CPU, convert weights to float32, the only type that is fast there."
    )


class AdapterSettings(_Settings):
    """What trains."""

    fine_tune_type: Literal["lora", "dora", "full"] = _setting(
        "lora", "Train adapters, or with `full` the blocks' own weights."
    )
    num_layers: Whole = _setting(
        16, "How many blocks train, counted from the last; -1 for all.", ge=-1
    )
    lora_parameters: LoraParameters = _setting(
        _LORA, "`rank`, `scale`, `dropout`, and `keys` to choose layers."
    )
    rank: Count | None = _setting(
        None, "The adapters' rank. Short for `rank` in `lora_parameters`.", exclude=True
    )
    resume_adapter_file: Location | None = _setting(
        None,
        "Start from this adapter, a safetensors file or its folder. It brings its type, rank, scale"
        " and layers.",
    )


class DataSettings(_Settings):
    """Where rows come from, and how they become tokens."""

    data: Data = _setting(
        "mlx-community/WikiSQL",
        "A folder, a file, a name on the Hub, or a list of `{path, weight}`.",
    )
    hf_dataset: tuple[HubSet, ...] | None = _setting(
        None, "Sets on the Hub with their splits and fields, in place of `data`."
    )
    valid_fraction: Number = _setting(
        0.0, "Without a validation set, hold out this share of the rows.", ge=0, le=0.5
    )
    max_seq_length: Whole = _setting(2048, "Rows are cut to this many tokens.", ge=2)
    train_on: Literal["all", "assistant", "last"] | None = _setting(
        None,
        "Train on `all` of a chat (the default), each `assistant` turn, or the `last`.",
    )
    mask_prompt: bool = _setting(False, "The same as `train_on: last`.")
    packing: bool = _setting(False, "Join plain texts into rows of `max_seq_length`.")
    group_by_length: bool = _setting(
        True, "Draw each update from rows of like length, so that little is padding."
    )
    streaming: bool = _setting(False, "Tokenize as training goes, with no cache.")
    shuffle_buffer: Count = _setting(1000, "Rows that a stream is shuffled within.")
    chat_template: Location | None = _setting(
        None, "A Jinja file, or `chatml`, in place of the model's own template."
    )
    chat_template_kwargs: dict[str, Any] = _setting(
        {}, "Variables for the template, such as `{enable_thinking: false}`. A row's win."
    )
    system_prompt: str | None = _setting(
        None, "The system message of every chat that has none of its own."
    )
    text_feature: str = _setting(_FEATURES.text_feature, "The field that holds plain text.")
    prompt_feature: str = _setting(_FEATURES.prompt_feature, "The field that holds a prompt.")
    completion_feature: str = _setting(
        _FEATURES.completion_feature, "The field that holds its answer."
    )
    chat_feature: str = _setting(_FEATURES.chat_feature, "The field that holds a chat.")

    @property
    def trained_turns(self) -> str:
        return self.train_on or ("last" if self.mask_prompt else "all")

    @property
    def features(self) -> Features:
        return _features(self)

    @property
    def data_sets(self) -> tuple[DataSet, ...]:
        return (DataSet(path=self.data),) if isinstance(self.data, str) else self.data

    @property
    def names_data(self) -> bool:
        return "data" in self.model_fields_set or bool(self.hf_dataset)


class TrainingSettings(_Settings):
    """The objective, the optimizer and the length of the run."""

    train: bool | None = _setting(None, "Train. Implied unless `test` is set.")
    objective: Literal["sft", "dpo", "orpo"] = _setting(
        "sft", "Learn each next token, or with `dpo` or `orpo` from preference pairs."
    )
    beta: Annotated[Number, Field(gt=0)] = _setting(
        0.1,
        "With `dpo`, higher values keep the model closer to the one it started from. With `orpo`,"
        " the weight of the odds ratio.",
    )
    iters: Count = _setting(1000, "Batches to train on.")
    epochs: Annotated[Number, Field(gt=0, le=1e6)] | None = _setting(
        None, "Passes over the training set, in place of `iters`."
    )
    batch_size: Count = _setting(4, "Rows in a batch, over all ranks.")
    grad_accumulation_steps: Count = _setting(1, "Batches in an update.")
    seed: Whole = _setting(
        0, "Fixes the adapters' start, the row order and dropout.", ge=0, lt=2**63
    )
    optimizer: Literal["adam", "adamw", "muon", "sgd", "adafactor"] = _setting(
        "adam", "The optimizer."
    )
    optimizer_config: dict[str, dict[str, Any] | None] = _setting(
        {}, "Arguments by optimizer, such as `adamw: {weight_decay: 0.05}`."
    )
    learning_rate: Number = _setting(1e-5, "The rate, or a schedule's peak.", ge=0)
    lr_schedule: AnySchedule | None = _setting(
        None,
        "`cosine` or `linear`, which fall from `learning_rate` to zero over the whole run, or"
        " `constant`. Or `name` and `arguments` of an MLX schedule, `warmup`, `warmup_init`.",
    )
    warmup_ratio: Annotated[Number, Field(ge=0, lt=1)] | None = _setting(
        None, "The share of the run's updates over which the rate rises from zero."
    )
    warmup_steps: Annotated[Whole, Field(ge=0, le=10**9)] | None = _setting(
        None, "The same as a number of updates, in place of `warmup_ratio`."
    )
    weight_decay: Annotated[Number, Field(ge=0)] | None = _setting(
        None, "The optimizer's weight decay. If no optimizer is named, it is `adamw`."
    )
    max_grad_norm: Annotated[Number, Field(gt=0)] | None = _setting(
        None, "Scale an update's gradient down to at most this norm."
    )
    neftune_alpha: Number = _setting(
        0.0, "Add NEFTune's noise to the embeddings; 5 is usual.", ge=0
    )
    early_stopping_patience: Count | None = _setting(
        None, "Stop after this many validations in a row without a new best loss."
    )
    rank_timeout: Annotated[Number, Field(gt=0, le=1e6)] = _setting(
        1800, "Seconds to wait for another rank before saving and stopping."
    )

    @property
    def updates(self) -> int:
        """The last update may have fewer batches than the others."""
        return -(-self.iters // self.grad_accumulation_steps)


class MemorySettings(_Settings):
    """How much memory a run may use, and how it saves some."""

    memory_budget: Budget | None = _setting(
        None, "The whole process's limit, such as `12GB`. By default the machine's."
    )
    on_leak: Literal["stop", "warn", "restart"] = _setting(
        "stop", "What to do when a leak is about to pass the budget."
    )
    grad_checkpoint: bool = _setting(
        False, "Always recompute activations, and not only when they would not fit."
    )
    offload: Literal["auto", "none", "activations", "all"] = _setting(
        "auto",
        "Keep block inputs (`activations`), or weights too (`all`), on disk; `auto` if need be;"
        " or `none`.",
    )
    cache_frozen: AutoOrNot = _setting(
        "auto",
        "Compute the blocks below the trained ones once for each row, and keep the result on disk:"
        " `true`, `false`, or `auto` if that is faster or makes the run fit.",
    )
    cache_limit: Budget = _setting(
        50 * 10**9, "The most that the frozen cache takes on disk, for all models together."
    )
    tile_tokens: Count | None = _setting(
        None, "Tokens in a tile, over all rows. By default just enough for the device."
    )
    clear_cache_threshold: Size = _setting(
        0, "The bound on MLX's buffer cache, such as `1GB`; 0 chooses one."
    )
    wired_limit: Wired = _setting(
        "auto", "A size that macOS may not swap out. `auto` and `off` wire nothing."
    )


class EvaluationSettings(_Settings):
    """Validation and the test."""

    steps_per_eval: Count = _setting(200, "Iterations between validations.")
    val_batches: Whole = _setting(25, "Batches in a validation; -1 for all, 0 for none.", ge=-1)
    sample_prompts: Prompts | None = _setting(
        None,
        "Prompts to answer before training and at each validation: a list, or how many to take from"
        " the validation set.",
    )
    sample_max_tokens: Count = _setting(100, "The most tokens in each of those answers.")
    test: bool = _setting(False, "Score the test set, after training or alone.")
    test_batches: Batches = _setting(500, "Batches in a test; -1 for all.")


class OutputSettings(_Settings):
    """The run's folder, and what is reported."""

    adapter_path: Location = _setting(
        "adapters",
        "The run's folder. With `test` alone, also its `best`, a numbered save, or empty for the"
        " base model.",
    )
    resume: bool = _setting(
        False, "Continue the run in `adapter_path` exactly, with its own settings."
    )
    overwrite: bool = _setting(False, "Start again over an unfinished run.")
    save_total_limit: Count | None = _setting(None, "Numbered adapters to keep.")
    save_every: Count = _setting(100, "Iterations between saves.")
    steps_per_report: Count = _setting(10, "Iterations between printed lines.")
    report_to: Names | None = _setting(
        None, "Any of `tensorboard`, `wandb` and `swanlab`, with commas between."
    )
    project_name: str | None = _setting(None, "The project in `wandb` or `swanlab`.")


class Config(
    OutputSettings,
    EvaluationSettings,
    MemorySettings,
    TrainingSettings,
    DataSettings,
    AdapterSettings,
    ModelSettings,
):
    """The settings of a run. Those that `mlx_lm.lora` has keep their names and defaults.

    A part of the program that needs one group of them takes that group's class.
    """

    @model_validator(mode="before")
    @classmethod
    def _put_rank_in_its_place(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("rank") is None:
            return values
        lora = values.get("lora_parameters", {})
        if isinstance(lora, LoraParameters):
            lora = lora.model_dump(exclude_unset=True)
        if not isinstance(lora, dict):
            return values  # Its own validation says what is wrong.
        if lora.get("rank", values["rank"]) != values["rank"]:
            raise ValueError("rank and lora_parameters.rank differ. Keep one.")
        return values | {"lora_parameters": {**lora, "rank": values["rank"]}}

    @property
    def trains(self) -> bool:
        return not self.test if self.train is None else self.train

    @property
    def sides(self) -> int:
        """The examples in a row. It is here for programs that were written against it."""
        return 1 if self.objective == "sft" else 2
