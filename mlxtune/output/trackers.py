"""`report_to`: send a run's figures to TensorBoard, Weights & Biases or SwanLab."""

import html
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, Self

from mlxtune import events, notices
from mlxtune.config import Config
from mlxtune.errors import InputError, MlxtuneError, first_line, near_miss
from mlxtune.places import TENSORBOARD_FOLDER
from mlxtune.text import printable


class _Client(Protocol):
    def start(self, config: Config, done: int) -> None: ...
    def log(self, figures: dict[str, float], iteration: int) -> None: ...
    def log_text(self, name: str, text: str, iteration: int) -> None: ...
    def finish(self, failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self) -> None:
        self._files = import_module("tensorboard.summary.writer.event_file_writer")
        self._messages = import_module("tensorboard.compat.proto.event_pb2")

    def start(self, config: Config, done: int) -> None:
        folder = Path(config.adapter_path, TENSORBOARD_FOLDER)
        self._writer = self._files.EventFileWriter(str(folder), flush_secs=10)
        if done:  # This has TensorBoard forget what came after the checkpoint.
            restart = self._messages.SessionLog(status=self._messages.SessionLog.START)
            self._add(step=done + 1, session_log=restart)

    def log(self, figures: dict[str, float], iteration: int) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
        self._add(step=iteration, summary={"value": values})

    def log_text(self, name: str, text: str, iteration: int) -> None:
        # TensorBoard reads a text as Markdown, which leaves a block of HTML as it is.
        tensor = {"dtype": "DT_STRING", "string_val": [_as_html(text).encode()]}
        value = {
            "tag": name,
            "tensor": tensor,
            "metadata": {"plugin_data": {"plugin_name": "text"}},
        }
        self._add(step=iteration, summary={"value": [value]})

    def finish(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        self._writer.add_event(self._messages.Event(wall_time=time.time(), **fields))


class _WandB:
    def __init__(self) -> None:
        self._library = import_module("wandb")

    def start(self, config: Config, done: int) -> None:
        # It would otherwise take over the terminal, and a run that the program has of its own.
        settings = self._library.Settings(console="off", reinit="create_new")
        self._run = self._library.init(
            dir=config.adapter_path, settings=settings, **_run_description(config)
        )

    def log(self, figures: dict[str, float], iteration: int) -> None:
        self._run.log(figures, step=iteration)

    def log_text(self, name: str, text: str, iteration: int) -> None:
        self._run.log({name: self._library.Html(_as_html(text))}, step=iteration)

    def finish(self, failed: bool) -> None:
        self._run.finish(int(failed))


class _SwanLab:
    def __init__(self) -> None:
        self._library = import_module("swanlab")

    def start(self, config: Config, done: int) -> None:
        folder = Path(config.adapter_path, "swanlog")
        # It would otherwise ask for a key, and take over the terminal.
        settings = self._library.Settings(interactive=False, terminal={"proxy_type": "none"})
        self._run = self._library.init(
            log_dir=str(folder), settings=settings, **_run_description(config)
        )

    def log(self, figures: dict[str, float], iteration: int) -> None:
        self._run.log(figures, step=iteration)

    def log_text(self, name: str, text: str, iteration: int) -> None:
        self._run.log({name: self._library.Text(text)}, step=iteration)

    def finish(self, failed: bool) -> None:
        self._run.finish("crashed" if failed else "success")


_CLIENTS: dict[str, type[_Client]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
    "swanlab": _SwanLab,
}


class Trackers:
    """A callback that passes events on to the trackers that `report_to` names.

    A tracker that fails is dropped with a notice, and the run goes on. One that is unknown or not
    installed is refused, unless the run is resumed.
    """

    def __init__(self, config: Config) -> None:
        """Import the libraries at once, so that the plan counts their memory."""
        self._config = config
        self._clients: dict[str, _Client] = {}
        self._started: set[str] = set()
        names = (config.report_to or "").lower().replace(",", " ").split()
        for name in dict.fromkeys(names):
            if name == "none":
                continue
            if name in _CLIENTS and find_spec(name):
                with self._guarded(name):
                    self._clients[name] = _CLIENTS[name]()
            elif config.resume:
                notices.warn(
                    "tracker-missing", f"The run goes on without a tracker. {_why_missing(name)}"
                )
            else:
                raise InputError(_why_missing(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.finish(failed=kind is not None)

    def finish(self, failed: bool = False) -> None:
        started, self._started = self._started, set()
        for name in started:
            with self._guarded(name):
                self._clients[name].finish(failed)

    def __call__(self, event: events.Event) -> None:
        for name, client in list(self._clients.items()):
            with self._guarded(name):
                if isinstance(event, events.Start) and name not in self._started:
                    client.start(self._config, event.iter)
                    self._started.add(name)
                elif name in self._started:
                    _send(client, event)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Drop the tracker with a notice if the code within fails."""
        try:
            yield
        except MlxtuneError:  # A signal that came meanwhile.
            raise
        except (Exception, SystemExit) as error:
            notices.warn("tracker-failed", f"The run goes on without {name}: {first_line(error)}.")
            self._clients.pop(name, None)
            self._started.discard(name)


def _send(client: _Client, event: events.Event) -> None:
    if isinstance(event, events.SampleAnswer):
        text = f"Prompt: {event.prompt}\nAnswer: {event.answer}"
        client.log_text(f"samples/{event.number}", printable(text), event.iter)
    elif isinstance(event, events.Completions):
        text = f"Prompt: {event.prompt}\nBest: {event.best}\nWorst: {event.worst}"
        client.log_text("completions", printable(text), event.iter)
    elif figures := _figures(event):
        client.log(figures, event.iter)


def _why_missing(name: str) -> str:
    if name in _CLIENTS:
        return (
            f"report_to: {name} is not installed. Run pip install 'mlxtune[{name}]', or write none."
        )
    choice = near_miss(name, _CLIENTS) or ", ".join(_CLIENTS)
    return f"report_to: {name} is not a tracker. Write {choice} or none."


def _as_html(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"


def _run_description(config: Config) -> dict[str, Any]:
    return {
        "project": config.project_name,
        "name": Path(config.adapter_path).resolve().name,
        "config": config.model_dump(mode="json"),
    }


def _figures(event: events.Event) -> dict[str, float]:
    """Return an event's figures, under mlx-lm's names if it has any, so dashboards carry over."""
    found: dict[str, float | None] = {}
    match event:
        case events.Step():
            found = {
                "train_loss": event.loss,
                "peak_memory": event.peak_bytes / 1e9,
                "tokens_per_second": event.tokens / event.seconds,
                "learning_rate": event.learning_rate,
                "grad_norm": event.grad_norm,
                "seq_len": event.seq_len,
                **event.metrics,
                "memory/peak_bytes": event.peak_bytes,
                "memory/active_bytes": event.active_bytes,
                "memory/cache_bytes": event.cache_bytes,
                "memory/process_bytes": event.process_bytes,
            }
        case events.Validation():
            prefix = "test" if isinstance(event, events.Test) else "val"
            figures = event.metrics | {"loss": event.loss}
            found = {f"{prefix}_{name}": value for name, value in figures.items()}
        case events.Log():
            found = dict(event.metrics)
        case events.Planned():
            found = {"memory/budget_bytes": event.budget_bytes}
        case events.Alarm():
            found = {f"memory/alarm_{event.cause}": event.bytes_per_iter}
        case events.AllClear():
            found = {f"memory/alarm_{event.cause}": 0}
    return {name: value for name, value in found.items() if value is not None}
