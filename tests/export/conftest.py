import pytest

from tests import tiny


@pytest.fixture
def exported(train, cli, config, tmp_path):
    """Train until the adapter matters, and export it.

    The function returns the exit code, what was said on standard error, and the output's path.
    """

    def run(kind, *flags, model=config["model"], **settings):
        settings = {"iters": 3, "learning_rate": 3e-3, "val_batches": 0, "model": model} | settings
        train(train_data=tiny.texts(4), **settings)
        output = tmp_path / "out" / kind
        code, _, said = cli(
            "export", config["adapter_path"], "--format", kind, "--output", output, *flags
        )
        return code, said, output

    return run
