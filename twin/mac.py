"""Make this process look like a Mac to mlxtune, mlx-lm and MLX's own Python layers."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest import mock

from twin import native

HOST_BYTES = 400 * 10**6  # Python and its libraries, in a dry run.


@dataclass(frozen=True)
class Mac:
    """The constants of the time model. docs/twin.md says where each comes from."""

    flops_per_second: float
    bytes_per_second: float
    buffer_kernels: int = 40
    buffer_elements: int = 40  # In units of 2**20.
    fresh_bytes_per_second: float = 20e9
    kernel_seconds: float = 3e-6
    encode_seconds: float = 4e-6
    wait_seconds: float = 180e-6
    shader_seconds: float = 20e-3


MACS = {
    "M3 Pro": Mac(5e12, 0.75 * 150e9),
    "M4 Pro": Mac(7e12, 0.75 * 273e9),
    "M4 Max": Mac(14e12, 0.75 * 546e9, 50, 50),
}


def configure(mac="M4 Pro", in_flight=10, dry=False, gibibytes=128, lag_seconds=0, fill_tokens=0):  # noqa: PLR0913
    """Choose the Mac, at any time. A `dry` run skips all arithmetic, and its values are zeros.

    `in_flight` is how many command buffers the encoder runs ahead of the GPU. The footprint
    remembers freed memory for `lag_seconds`. A product of fewer than `fill_tokens` tokens takes as
    long as one of that many.
    """
    settings = native.settings()
    for name, value in asdict(MACS[mac]).items():
        setattr(settings, name, value)
    settings.in_flight, settings.dry, settings.lag_seconds = in_flight, dry, lag_seconds
    settings.working_set_bytes = gibibytes * 2**30 * 2 // 3
    settings.fill_tokens = fill_tokens


def start(**choices):
    """Load the twin, and `configure` it."""
    import mlxtune  # noqa: F401  (loads a fast BLAS, which has to come before MLX too)

    configure(**choices)
    _stand_in_for_the_gpu()
    _stand_in_for_macos()
    _time_the_gpu_by_the_model()


def modelled_time():
    """A context in which Python's clocks read the model's time, and sleeping takes none."""
    clocks = dict.fromkeys(("perf_counter", "monotonic", "sleep"), native.clock)
    return mock.patch.multiple(time, **clocks)


def _stand_in_for_the_gpu():
    import mlx.core as mx

    from twin.custom_kernels import metal_kernel

    class Gpu(mx.Device):
        """Runs on the CPU, and equals the GPU."""

        def __eq__(self, other):
            return other == mx.gpu

        def __ne__(self, other):
            return not self == other

    def device_info():
        settings = native.settings()
        working_set = int(settings.working_set_bytes)
        # Each GPU has a name of its own, under which mlxtune keeps what it has measured of it.
        teraflops, fill_tokens = settings.flops_per_second / 1e12, settings.fill_tokens
        return {
            "device_name": f"Metal twin of {teraflops:g} TFLOPS, filled by {fill_tokens:g} tokens",
            "architecture": "applegpu_g16s",  # An M4 Pro's or Max's.
            "memory_size": working_set * 3 // 2,
            "max_recommended_working_set_size": working_set,
            "resource_limit": 499_000,
        }

    def load(file, *arguments, **options):
        loaded = real_load(file, *arguments, **options)
        if native.settings().dry and Path(file).match("model*.safetensors"):
            return {name: mx.zeros(value.shape, value.dtype) for name, value in loaded.items()}
        return loaded

    real_load, gpu = mx.load, Gpu(mx.cpu)
    mx.default_device, mx.device_info, mx.load = lambda: gpu, device_info, load
    mx.metal.is_available, mx.fast.metal_kernel = lambda: True, metal_kernel


def _stand_in_for_macos():
    """A dry run touches none of its pages, so Linux's readings would say nothing."""
    import mlx.core as mx

    from mlxtune.device import system

    def when_dry(name, reading):
        real = getattr(system, name)
        setattr(system, name, lambda: reading() if native.settings().dry else real())

    when_dry("process_bytes", lambda: HOST_BYTES + native.footprint())
    when_dry("ceiling_bytes", lambda: mx.device_info()["memory_size"])
    when_dry("available_bytes", lambda: system.ceiling_bytes() - system.process_bytes())


def _time_the_gpu_by_the_model():
    """A measured profile then repeats, also outside `modelled_time`."""
    from mlxtune.device import meter

    def without_python():
        counts = native.counts()
        return counts["seconds"] - counts["python_seconds"]

    meter.clock = without_python
