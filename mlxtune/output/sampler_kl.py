"""Notice when the sampler and the trainer disagree about the tokens that were sampled."""

FIGURE = "sampler_kl"
HIGH = 0.04  # Ten times what rounding gives in a mixture of experts.
USUAL = "Rounding gives about 0.0002 in a dense model, and 0.004 in a mixture of experts."
_HIGH_IN_A_ROW = 3  # A single batch of few tokens may be high by chance.


class SamplerCheck:
    """Follows the KL of batches that train for the first time, on the weights that sampled them."""

    def __init__(self) -> None:
        self._high_in_a_row = 0
        self._has_warned = False

    def note(self, kl: float) -> str | None:
        """Count a batch. Returns a warning, the first time that the KL has stayed high."""
        self._high_in_a_row = self._high_in_a_row + 1 if kl > HIGH else 0
        if self._has_warned or self._high_in_a_row < _HIGH_IN_A_ROW:
            return None
        self._has_warned = True
        return (
            f"{FIGURE} is {kl:.2g}, so training gives the sampled tokens other probabilities than"
            f" sampling did, and may learn poorly. {USUAL} Turn off any dropout or NEFTune. If"
            " there is none, report it as a bug, with the model's name."
        )
