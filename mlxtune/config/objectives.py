"""The objectives as a config knows them, and their own settings, with TRL's names and defaults."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlxtune.config.base import Settings, setting
from mlxtune.config.values import Count, Location, Number, Whole, as_list


def _scaling_by_name(value: Any) -> Any:
    """Read `true` as `group` and `false` as `none`, as TRL does."""
    return {"true": "group", "false": "none"}.get(str(value).lower(), value)


_Scaling = Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling_by_name)]


class SamplingSettings(Settings):
    """How the model writes completions for `grpo`, and for `distill` with `on_policy`."""

    max_completion_length: Count = setting(
        512, "The most tokens in a sampled completion, or in one turn of an episode."
    )
    temperature: Number = setting(
        1.0,
        "Divides the logits, in sampling and in the loss. With `distill`, the teacher's too.",
        ge=0.01,
        le=100,
    )
    top_p: Number = setting(
        1.0, "Sample only the likeliest tokens that have this share between them.", gt=0, le=1
    )
    top_k: Whole = setting(0, "Sample only so many of the likeliest tokens; 0 for all.", ge=0)


class RewardSettings(Settings):
    """For `objective: grpo`."""

    rewards: Annotated[tuple[Location, ...], BeforeValidator(as_list)] | None = setting(
        None,
        "What scores a completion: `exact`, `contains`, `f1`, `number`, `json`, `tool_call`, or"
        " your own `FILE.py:FUNCTION`. Several are added up.",
    )
    reward_weights: Annotated[tuple[Number, ...], BeforeValidator(as_list)] | None = setting(
        None, "A factor for each of the `rewards`."
    )
    num_generations: Whole = setting(8, "Completions for each prompt.", ge=2, le=1024)
    num_iterations: Count = setting(1, "Updates that train on the same completions.")
    loss_type: Literal["dapo", "dr_grpo", "grpo"] = setting(
        "dapo",
        "Divide the loss by the update's tokens, by the most that it could have had, or each"
        " completion's loss by its own tokens.",
    )
    scale_rewards: _Scaling = setting(
        "group", "Whose standard deviation of rewards divides the advantages."
    )
    epsilon: Number = setting(
        0.2, "How far a ratio of probabilities may move from 1 before it is clipped.", ge=0
    )
    epsilon_high: Annotated[Number, Field(ge=0)] | None = setting(
        None, "The same for moving up, if that should differ from `epsilon`."
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token", "Take that ratio for each token, or one for a whole completion, as GSPO does."
    )
    use_bias_correction_kl: bool = setting(
        True, "Multiply the KL term by that ratio. Off, it is the term of GRPO's paper."
    )
    mask_truncated_completions: bool = setting(
        False, "Do not train on completions that were cut before the model stopped."
    )


class EpisodeSettings(Settings):
    """What the model acts on over several turns: under `objective: grpo`, in `eval` and `chat`."""

    tools: Annotated[tuple[Location, ...], BeforeValidator(as_list)] | None = setting(
        None, "Functions that the model may call, each as `FILE.py:FUNCTION`."
    )
    environment: Location | None = setting(
        None,
        "A class with `reset`, as `FILE.py:CLASS`. Each episode gets an object of it, whose `step`"
        " answers the model, or whose public methods are tools.",
    )
    max_turns: Count | None = setting(
        None, "The most times that the model speaks in an episode. `max_seq_length` ends it too."
    )
    tool_timeout: Number = setting(
        60.0, "Seconds after which a tool or an environment is given up on.", gt=0, le=1e6
    )


SELF = "self"
"""As `teacher`, the model that the run started from. A folder of that name is `./self`."""


class DistillationSettings(Settings):
    """For `objective: distill`."""

    teacher: Location | None = setting(
        None,
        "The model to learn from: a folder, or a name on the Hub, with the same tokens."
        " Or `self`, the model that the run started from. A folder of that name is `./self`.",
    )
    teacher_context: str | None = setting(
        None, "Text that only the teacher sees. A row's own field of that name wins."
    )
    sft_weight: Number = setting(
        0.0, "The share of the loss that is plain cross-entropy on the rows' tokens.", ge=0, le=1
    )
    on_policy: bool = setting(
        False,
        "Distill on the model's own completions of the prompts, and not on the rows' answers.",
    )


class PreferenceSettings(Settings):
    """For the objectives that learn from better and worse answers."""

    simpo_gamma: Number = setting(
        0.5, "For `simpo`, the margin by which the chosen answer's reward should lead.", ge=0
    )
    desirable_weight: Number = setting(1.0, "For `kto`, the weight of a good answer's loss.", ge=0)
    undesirable_weight: Number = setting(1.0, "For `kto`, the weight of a bad answer's loss.", ge=0)


RowKind = Literal["examples", "pairs", "labelled", "prompts"]
"""What a row is: one example, a chosen and a rejected one, one that is good or bad, or a prompt."""


@dataclass(frozen=True)
class Method:
    """What has to be known of an objective before MLX is loaded. Its loss is in `objectives/`.

    `losses` are the values that `loss_type` may have, and `settings` are those that only some
    objectives read. `beta` is its default, or None if it has none. `init` multiplies the learning
    rate for SFT by `rate_factor`.
    """

    rows: RowKind
    losses: tuple[str, ...]
    settings: tuple[str, ...] = ()
    beta: float | None = 0.1
    rate_factor: float = 0.1
    compares_rows: bool = False

    @property
    def has_rewards(self) -> bool:
        return "rewards" in self.settings

    @property
    def has_teacher(self) -> bool:
        return "teacher" in self.settings

    @property
    def may_sample(self) -> bool:
        return "max_completion_length" in self.settings


_OF_GRPO = (
    *SamplingSettings.model_fields,
    *RewardSettings.model_fields,
    *EpisodeSettings.model_fields,
)
_OF_DISTILL = (*SamplingSettings.model_fields, *DistillationSettings.model_fields)
_OF_KTO = ("desirable_weight", "undesirable_weight")

METHODS = {
    "sft": Method("examples", ("nll", "chunked_nll", "cross_entropy"), beta=None, rate_factor=1),
    "dpo": Method("pairs", ("sigmoid",)),
    "orpo": Method("pairs", ("orpo",)),
    "simpo": Method("pairs", ("simpo",), ("simpo_gamma",), beta=2.0),
    "kto": Method("labelled", ("kto",), _OF_KTO, compares_rows=True),
    "grpo": Method("prompts", ("dapo", "dr_grpo", "grpo"), _OF_GRPO, beta=0.0, rate_factor=0.25),
    "distill": Method("examples", ("jsd",), _OF_DISTILL, beta=0.0, rate_factor=1),
}
OBJECTIVE_SETTINGS = {name for method in METHODS.values() for name in method.settings}
if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[tuple(METHODS)]
