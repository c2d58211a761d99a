"""Vision models. They need mlx-vlm, so this package's modules are imported only on demand."""

from importlib.util import find_spec

from mlxtune.errors import InputError


def require_mlx_vlm(wanted_by: str) -> None:
    """Raise if mlx-vlm is not installed. `wanted_by` is the subject of the error's sentence."""
    if not find_spec("mlx_vlm"):
        raise InputError(f"{wanted_by} needs mlx-vlm. Install it: pip install 'mlxtune[vision]'")
