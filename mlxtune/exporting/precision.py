"""How finely a whole model is to be stored."""

from dataclasses import dataclass

from mlxtune.errors import InputError

_DTYPES = "float32", "bfloat16", "float16"
_BITS = {"merged": (2, 3, 4, 5, 6, 8), "gguf": (4, 5, 8, 16)}
_GROUP_SIZES = 32, 64, 128


@dataclass(frozen=True)
class Precision:
    """The dtype and the quantization of a whole model. What is None is as in the base model."""

    dtype: str | None
    quantize: bool
    bits: int | None
    group_size: int | None

    @classmethod
    def for_format(
        cls,
        format: str,
        dtype: str | None,
        quantize: bool,
        bits: int | None,
        group_size: int | None,
    ) -> "Precision":
        """Return what the flags ask for, if the format has it."""
        quantize = quantize or bits is not None or group_size is not None
        if format not in _BITS:
            if dtype or quantize:
                raise InputError(
                    "--dtype, --quantize and --q-bits are for --format gguf and merged. Leave them"
                    " out."
                )
            return cls(None, False, None, None)
        if format == "merged" and bits == 16:
            raise InputError("For a merged model in 16 bits, pass --dtype float16 and no --q-bits.")
        _check_choice("--dtype", dtype, _DTYPES)
        _check_choice(f"For --format {format}, --q-bits", bits, _BITS[format])
        _check_choice("--q-group-size", group_size, _GROUP_SIZES)
        if format == "gguf":
            if group_size:
                raise InputError("GGUF's groups always have 32 weights. Leave out --q-group-size.")
            if dtype and quantize:
                raise InputError(
                    "A GGUF file is either quantized or in a --dtype. Pass only one of --dtype,"
                    " --quantize and --q-bits."
                )
            if bits == 16:
                return cls("float16", False, None, None)
        return cls(dtype, quantize, bits, group_size)

    @property
    def remedy(self) -> str:
        """What would keep more of an update in a merged model."""
        return "more --q-bits, or no --quantize" if self.quantize else "--dtype float32"


def _check_choice(flag: str, value: object, choices: tuple[object, ...]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{flag} is one of {', '.join(map(str, choices))}, and not {value!r}.")
