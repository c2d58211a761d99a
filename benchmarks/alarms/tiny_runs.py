"""Train a tiny model for many iterations, and keep next to nothing, so as not to leak."""

import mlxtune
from tests import tiny


def train_for_alarms(scratch, settings, callbacks=(), *, blocks=1, **data):
    """Return the alarms of a run. `data` are further arguments of `mlxtune.train`."""
    alarms = []

    def note(event):
        if event.event == "alarm":
            alarms.append(event)

    config = {
        "model": settings.get("model") or tiny.save(scratch / "model", num_hidden_layers=blocks),
        "adapter_path": str(scratch / "run"),
        "batch_size": 1,
    }
    mlxtune.train(config | settings, [note, *callbacks], quiet=True, **data)
    return alarms
