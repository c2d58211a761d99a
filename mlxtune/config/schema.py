"""Every setting, with its type, default and meaning. Flags and the docs' table derive from here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    model_validator,
)

from mlxtune.config.base import Settings, setting
from mlxtune.config.objectives import (
    METHODS,
    DistillationSettings,
    EpisodeSettings,
    Method,
    ObjectiveName,
    PreferenceSettings,
    RewardSettings,
    SamplingSettings,
)
from mlxtune.config.record import RunRecord
from mlxtune.config.values import (
    AutoOrNot,
    Batches,
    Bits,
    Budget,
    Classes,
    Columns,
    Count,
    Location,
    Names,
    Number,
    PromptColumns,
    Prompts,
    Size,
    Whole,
    Wired,
)


class LoraParameters(Settings):
    """The shape of the adapters, and the layers that get them."""

    rank: Count = 8
    scale: Number = 20.0
    dropout: Number = Field(0.0, ge=0, lt=1)
    keys: tuple[str, ...] | None = Field(None, min_length=1)


class Schedule(Settings):
    """One of `mlx.optimizers.schedulers`, after a linear warm-up. Both count updates."""

    name: Literal["cosine_decay", "exponential_decay", "linear_schedule", "step_decay"]
    arguments: tuple[Number, ...] = Field(min_length=1)
    warmup: Whole = Field(0, ge=0)
    warmup_init: Number = Field(0.0, ge=0)


class Features(Settings):
    """The names of a record's fields.

    If the prompt is made of several `prompt_columns`, `prompt_feature` is the name of the result.
    """

    text_feature: str = "text"
    prompt_feature: str = "prompt"
    completion_feature: str = "completion"
    chat_feature: str = "messages"
    label_feature: str = "label"
    unused_columns: Columns = ()
    prompt_columns: tuple[str, ...] = ()


# Not validated, since building the first validator would slow `--help` down.
_LORA = LoraParameters.model_construct()
_FEATURES = Features.model_construct()


class DataSet(Settings):
    """One of several sets. `weight` is its share of the rows drawn."""

    path: Location = Field(min_length=1)
    weight: Annotated[Number, Field(gt=0, le=1e12)] | None = None


class HubSet(Settings):
    """An entry of mlx-lm's `hf_dataset`. `config` has further arguments for `load_dataset`."""

    text_feature: str = _FEATURES.text_feature
    prompt_feature: PromptColumns = _FEATURES.prompt_feature
    completion_feature: str = _FEATURES.completion_feature
    chat_feature: str = _FEATURES.chat_feature
    label_feature: str = _FEATURES.label_feature
    unused_columns: Columns = ()
    path: Location
    train_split: str = "train[:80%]"
    valid_split: str = "train[-10%:]"
    test_split: str | None = None
    config: dict[str, Any] = Field({})

    @property
    def features(self) -> Features:
        return _features(self)


def _features(settings: BaseModel) -> Features:
    """Pick the names of a record's fields out of a larger group of settings."""
    names = settings.model_dump(include=set(Features.model_fields))
    columns = names["prompt_feature"]
    if not isinstance(columns, str):
        names |= {"prompt_feature": " + ".join(columns), "prompt_columns": columns}
    return Features(**names)


# A tag makes pydantic try only one side of a union, so that a wrong value gets only one error.
_TEXT, _LIST, _GROUP = "", "[]", "{}"
UNION_TAGS = (_TEXT, _LIST, _GROUP)
"""These appear in the path of a validation error, and are no keys."""

Data = Annotated[
    Annotated[Location, Field(min_length=1), Tag(_TEXT)]
    | Annotated[tuple[DataSet, ...], Field(min_length=1), Tag(_LIST)],
    Discriminator(lambda value: _LIST if isinstance(value, list | tuple) else _TEXT),
]

AnySchedule = Annotated[
    Annotated[Literal["cosine", "linear", "constant"], Tag(_TEXT)]
    | Annotated[Schedule, Tag(_GROUP)],
    Discriminator(lambda value: _GROUP if isinstance(value, dict | Schedule) else _TEXT),
]


class ModelSettings(Settings):
    """Which model is loaded, and how."""

    model: Location = setting("Qwen/Qwen3-0.6b", "A folder, or a name on the Hub.")
    revision: str | None = setting(
        None, "A branch, tag or commit of a model on the Hub. A run keeps to the commit it found."
    )
    allow_changed_base: bool = setting(
        False, "Use a run although its base model has changed. The flag `--model` implies this."
    )
    trust_remote_code: bool = setting(False, "Run code that comes with the model.")
    q_bits: Bits | None = setting(
        None,
        "Quantize the model to so many bits as it loads. 4 is usual. Its files stay as they are.",
    )
    cpu_float32: bool = setting(
        True, "On the CPU, convert weights to float32, the only type that is fast there."
    )
    vision: AutoOrNot = setting(
        "auto", "Load the model with mlx-vlm, to take images. `auto` does if the data has any."
    )
    image_processor_kwargs: dict[str, Any] = setting(
        {}, "Changes to the model's image processor, such as `{max_pixels: 200704}`."
    )


class AdapterSettings(Settings):
    """What trains."""

    fine_tune_type: Literal["lora", "dora", "full"] = setting(
        "lora", "Train adapters, or with `full` the blocks' own weights."
    )
    num_layers: Whole = setting(
        16, "How many blocks train, counted from the last; -1 for all.", ge=-1
    )
    lora_parameters: LoraParameters = setting(
        _LORA, "`rank`, `scale`, `dropout`, and `keys` to choose layers."
    )
    rank: Count | None = setting(
        None, "The adapters' rank. Short for `rank` in `lora_parameters`.", exclude=True
    )
    train_projector: bool = setting(
        False, "Also train the layers between a vision model's tower and its language model."
    )
    resume_adapter_file: Location | None = setting(
        None,
        "Start from this adapter, a safetensors file or its folder. It brings its type, rank, scale"
        " and layers.",
    )


class DataSettings(Settings):
    """Where rows come from, and how they become tokens."""

    data: Data = setting(
        "mlx-community/WikiSQL",
        "A folder, a file, a name on the Hub, or a list of `{path, weight}`.",
    )
    hf_dataset: tuple[HubSet, ...] | None = setting(
        None, "Sets on the Hub with their splits and fields, in place of `data`."
    )
    valid_fraction: Number = setting(
        0.0, "Without a validation set, hold out this share of the rows.", ge=0, le=0.5
    )
    max_seq_length: Whole = setting(2048, "Rows are cut to this many tokens.", ge=2)
    train_on: Literal["all", "assistant", "last"] | None = setting(
        None,
        "Train on each `assistant` turn of a chat (the default), on the `last`, or on `all` of it.",
    )
    mask_prompt: bool | None = setting(
        None, "As in mlx-lm: `true` is `train_on: last`, and `false` is `train_on: all`."
    )
    packing: bool = setting(False, "Join plain texts into rows of `max_seq_length`.")
    group_by_length: bool = setting(
        True, "Draw each update from rows of like length, so that little is padding."
    )
    streaming: bool = setting(False, "Tokenize as training goes, with no cache.")
    shuffle_buffer: Count = setting(1000, "Rows that a stream is shuffled within.")
    chat_template: Location | None = setting(
        None,
        "A Jinja file, or `chatml`, in place of the model's own template. With `none`, a prompt"
        " and its answer are strings that are joined as they are.",
    )
    chat_template_kwargs: dict[str, Any] = setting(
        {}, "Variables for the template, such as `{enable_thinking: false}`. A row's win."
    )
    system_prompt: str | None = setting(
        None, "The system message of every chat that has none of its own."
    )
    text_feature: str = setting(_FEATURES.text_feature, "The field that holds plain text.")
    prompt_feature: PromptColumns = setting(
        _FEATURES.prompt_feature,
        "The field that holds a prompt, or a list such as `[subject, body]` to make it of several.",
    )
    completion_feature: str = setting(
        _FEATURES.completion_feature, "The field that holds its answer."
    )
    chat_feature: str = setting(_FEATURES.chat_feature, "The field that holds a chat.")
    label_feature: str = setting(
        _FEATURES.label_feature, "For `kto`, the field that says if an answer is good or bad."
    )
    classes: Classes | None = setting(
        None,
        "Train a classifier, whose prediction is always one of these labels. `auto` takes them"
        " from the training rows.",
    )
    unused_columns: Columns = setting((), "Fields that are meant to be left unread.")

    @property
    def trained_turns(self) -> str:
        """The turns of a chat that are trained, by `train_on` or else by `mask_prompt`."""
        if self.train_on:
            return self.train_on
        if self.mask_prompt is None:
            return "assistant"
        return "last" if self.mask_prompt else "all"

    @property
    def features(self) -> Features:
        return _features(self)

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """The one column or the several that `prompt_feature` names."""
        names = self.prompt_feature
        return (names,) if isinstance(names, str) else names

    @property
    def is_classifier(self) -> bool:
        """Whether there are `classes`. With `auto`, that tuple is empty until the rows are read."""
        return self.classes is not None

    @property
    def data_sets(self) -> tuple[DataSet, ...]:
        return (DataSet(path=self.data),) if isinstance(self.data, str) else self.data

    @property
    def names_data(self) -> bool:
        """Whether the data is chosen, and not left to its default."""
        return "data" in self.model_fields_set or bool(self.hf_dataset)


class TrainingSettings(Settings):
    """The objective, the optimizer and the length of the run."""

    train: bool | None = setting(None, "Train. Implied unless `test` is set.")
    objective: ObjectiveName = setting(
        "sft",
        "Learn each next token; or with `dpo`, `orpo` or `simpo` from preference pairs, with `kto`"
        " from good and bad answers, with `grpo` from rewards, or with `distill` from a teacher.",
    )
    beta: Annotated[Number, Field(ge=0)] = setting(
        0.1,
        "With `dpo`, `kto` and `grpo`, higher values keep the model closer to the one it started"
        " from; for `grpo` it is 0 unless set. With `orpo`, the weight of the odds ratio. With"
        " `simpo`, the scale of the rewards, which is 2 unless set. With"
        " `distill`, 0 is the forward KL (usual) and 1 the reverse KL (usual with `on_policy`).",
    )
    iters: Count = setting(1000, "Batches to train on.")
    epochs: Annotated[Number, Field(gt=0, le=1e6)] | None = setting(
        None, "Passes over the training set, in place of `iters`."
    )
    batch_size: Count = setting(4, "Rows in a batch, over all ranks. For `grpo`, prompts.")
    grad_accumulation_steps: Count = setting(1, "Batches in an update.")
    seed: Whole = setting(
        0, "Fixes the adapters' start, the row order and dropout.", ge=0, lt=2**63
    )
    optimizer: Literal["adam", "adamw", "adamw_torch", "muon", "sgd", "adafactor"] = setting(
        "adam",
        "`adam` and `adamw` are mlx-lm's. `adamw_torch` is PyTorch's AdamW, which corrects the bias"
        " of its moments, with no weight decay unless that is set.",
    )
    optimizer_config: dict[str, dict[str, Any] | None] = setting(
        {}, "Arguments by optimizer, such as `adamw: {weight_decay: 0.05}`."
    )
    learning_rate: Number = setting(1e-5, "The rate, or a schedule's peak.", ge=0)
    lr_schedule: AnySchedule | None = setting(
        None,
        "`cosine` or `linear`, which fall from `learning_rate` to zero over the whole run, or"
        " `constant`. Or `name` and `arguments` of an MLX schedule, `warmup`, `warmup_init`.",
    )
    warmup_ratio: Annotated[Number, Field(ge=0, lt=1)] | None = setting(
        None, "The share of the run's updates over which the rate rises from zero."
    )
    warmup_steps: Annotated[Whole, Field(ge=0, le=10**9)] | None = setting(
        None, "The same as a number of updates, in place of `warmup_ratio`."
    )
    weight_decay: Annotated[Number, Field(ge=0)] | None = setting(
        None, "The optimizer's weight decay. If no optimizer is named, it is `adamw`."
    )
    max_grad_norm: Annotated[Number, Field(gt=0)] | None = setting(
        None, "Scale an update's gradient down to at most this norm."
    )
    neftune_alpha: Number = setting(0.0, "Add NEFTune's noise to the embeddings; 5 is usual.", ge=0)
    disable_dropout: bool | None = setting(
        None,
        "Train without dropout. It is the default with `dpo`, `orpo`, `simpo`, `kto`, `grpo` and"
        " `on_policy`.",
    )
    early_stopping_patience: Count | None = setting(
        None, "Stop after this many validations in a row without a new best loss."
    )
    rank_timeout: Annotated[Number, Field(gt=0, le=1e6)] = setting(
        1800, "Seconds to wait for another rank before saving and stopping."
    )

    @property
    def updates(self) -> int:
        """The number of updates in the run. The last may have fewer batches than the others."""
        return (self.iters + self.grad_accumulation_steps - 1) // self.grad_accumulation_steps


class MemorySettings(Settings):
    """How much memory a run may use, and how it saves some."""

    memory_budget: Budget | None = setting(
        None, "The whole process's limit, such as `12GB`. By default the machine's."
    )
    on_leak: Literal["stop", "warn", "restart"] = setting(
        "stop", "What to do when a leak is about to pass the budget."
    )
    grad_checkpoint: bool = setting(
        False, "Always recompute activations, and not only when they would not fit."
    )
    offload: Literal["auto", "none", "activations", "all"] = setting(
        "auto",
        "Keep block inputs (`activations`), or weights too (`all`), on disk; `auto` if need be;"
        " or `none`.",
    )
    cache_frozen: AutoOrNot = setting(
        "auto",
        "Compute the blocks below the trained ones once for each row, and keep the result on disk:"
        " `true`, `false`, or `auto` if that is faster or makes the run fit.",
    )
    cache_limit: Budget = setting(
        50 * 10**9,
        "The most that the frozen cache takes on disk, for all models together. Unless you set it,"
        " the cache also keeps to a tenth of the free disk.",
    )
    tile_tokens: Count | None = setting(
        None, "Tokens in a tile, over all rows. By default just enough for the device."
    )
    clear_cache_threshold: Size = setting(
        0, "The bound on MLX's buffer cache, such as `1GB`; 0 chooses one."
    )
    wired_limit: Wired = setting(
        "auto", "A size that macOS may not swap out. `auto` and `off` wire nothing."
    )


class EvaluationSettings(Settings):
    """Validation and the test."""

    steps_per_eval: Count = setting(200, "Iterations between validations.")
    val_batches: Whole = setting(25, "Batches in a validation; -1 for all, 0 for none.", ge=-1)
    sample_prompts: Prompts | None = setting(
        None,
        "Prompts to answer before training and at each validation: a list, or how many to take from"
        " the validation set.",
    )
    sample_max_tokens: Count = setting(100, "The most tokens in each of those answers.")
    test: bool = setting(False, "Score the test set, after training or alone.")
    test_batches: Batches = setting(500, "Batches in a test; -1 for all.")


class OutputSettings(Settings):
    """The run's folder, and what is reported."""

    adapter_path: Location = setting(
        "adapters",
        "The run's folder. With `test` alone, also its `best`, a numbered save, or empty for the"
        " base model.",
    )
    resume: bool = setting(
        False, "Continue the run in `adapter_path` exactly, with its own settings."
    )
    overwrite: bool = setting(False, "Start again over an unfinished run.")
    preferred_adapter: Literal["best", "last"] = setting(
        "best",
        "Which adapter the run names as it ends: that with the best validation loss, or the last."
        " With `last`, a validation loss that turns upward is not reported as overfitting.",
    )
    save_total_limit: Count | None = setting(None, "Numbered adapters to keep.")
    save_every: Count = setting(100, "Iterations between saves.")
    steps_per_report: Count = setting(10, "Iterations between printed lines.")
    report_to: Names | None = setting(
        None, "Any of `tensorboard`, `wandb` and `swanlab`, with commas between."
    )
    project_name: str | None = setting(None, "The project in `wandb` or `swanlab`.")


class Config(
    OutputSettings,
    EvaluationSettings,
    MemorySettings,
    PreferenceSettings,
    DistillationSettings,
    EpisodeSettings,
    RewardSettings,
    SamplingSettings,
    TrainingSettings,
    DataSettings,
    AdapterSettings,
    ModelSettings,
):
    """The settings of a run. Those that `mlx_lm.lora` has keep their names.

    A part of the program that needs one group of them takes that group's class. `run_record` is no
    setting: it comes with a stored run or adapter.
    """

    run_record: RunRecord = RunRecord.model_construct()
    _given_rows: Sequence[Any] | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _put_rank_in_its_place(cls, values: Any) -> Any:
        """Copy the short form `rank` into `lora_parameters`."""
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

    @model_validator(mode="after")
    def _give_beta_its_default(self) -> Self:
        """Give `beta` the objective's default. It stays unset, so it follows a new objective."""
        if "beta" not in self.model_fields_set and self.method.beta is not None:
            vars(self)["beta"] = self.method.beta
        return self

    @property
    def given_rows(self) -> Sequence[Any] | None:
        """The rows that `init` was given in place of a file. They count unless data is named."""
        return None if self.names_data else self._given_rows

    def with_rows(self, rows: Sequence[Any] | None) -> Self:
        """Return a copy that has these `given_rows`."""
        config = self.model_copy()
        config._given_rows = rows
        return config

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Show the `given_rows` in place of the default of `data`, which is then not read."""
        rows = self.given_rows
        for key, value in super().__repr_args__():
            yield key, f"<{len(rows):,} rows>" if key == "data" and rows is not None else value

    @property
    def method(self) -> Method:
        """What the objective is like, under these settings."""
        method = METHODS[self.objective]
        if self.on_policy and method.has_teacher:
            return replace(method, rows="prompts", beta=1.0)
        return method

    @property
    def has_environment(self) -> bool:
        """Whether an environment is named, or a program has passed one."""
        return bool(self.environment) or "environment_factory" in self.run_record.passed_from_python

    @property
    def has_turns(self) -> bool:
        """Whether anything responds to the model."""
        has_tools = bool(self.tools) or "tools" in self.run_record.passed_from_python
        return has_tools or self.has_environment

    @property
    def trains(self) -> bool:
        """Whether the run trains. Unless `train` says so, it does if `test` is off."""
        return not self.test if self.train is None else self.train
