"""How finely a merged model is to be stored."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """The dtype and the quantization of a merged model. What is None is as in the base model."""

    dtype: str | None
    quantize: bool
    bits: int | None
    group_size: int | None

    @property
    def remedy(self) -> str:
        """What would keep more of an update."""
        return "more --q-bits, or no --quantize" if self.quantize else "--dtype float32"
