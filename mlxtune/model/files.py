"""Find a model's files. Its description and tokenizer come first, so mistakes show early."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.nn as nn
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from mlx_lm import utils

from mlxtune import notices
from mlxtune.atomic import is_sidecar
from mlxtune.config import Config, ModelSettings
from mlxtune.config.record import BaseRecord
from mlxtune.errors import InputError, first_line, how_to_name_model
from mlxtune.model.file_changes import samples
from mlxtune.model.source import ModelSource
from mlxtune.model.weights import hollow_model, load_model, quantized, read_by
from mlxtune.vision import require_mlx_vlm

if TYPE_CHECKING:
    from mlxtune.vision.image_registry import ImageRegistry


_UNTRAINABLE = {
    "bitnet": "its layers are a Metal kernel that has no gradient",
    "muse_spark": "its layers are Metal kernels that have no gradient",
    "phi3small": "its block-sparse attention crashes the process on a causal mask",
}
WEIGHTS = "model*.safetensors"
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "*.model", "*.tiktoken")
_TOKENIZER_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".tiktoken", ".py")


@dataclass(frozen=True)
class ModelFiles(ModelSource):
    """A model whose `config.json` is at hand. Its weights may still be on the Hub.

    One that `is_hollow` loads without them, and has only their shapes. With `q_bits`, it is
    quantized as it loads. One from the Hub has a `commit`, from which all its files come.
    """

    name: str
    folder: Path
    config: dict[str, Any]
    trust_remote_code: bool
    is_hollow: bool = False
    q_bits: int | None = None
    image_registry: "ImageRegistry | None" = None
    commit: str | None = None

    @classmethod
    def of(cls, config: Config) -> "ModelFiles":
        """Find the base model of a run, in the form that its settings ask for."""
        return cls.base_of(config).in_bits(config.q_bits).as_asked(config)

    @classmethod
    def base_of(cls, config: Config) -> "ModelFiles":
        """Find the files that a stored run was trained on, or that a new one names."""
        known = config.run_record.base
        if config.revision not in (None, "main") and Path(config.model).is_dir():
            raise InputError(f"revision is for the Hub, and {config.model} is a folder. Remove it.")
        files = cls.find(config.model, config.trust_remote_code, known.commit or config.revision)
        if not known.weights or not files.has_weights:
            return files
        change = files._changed_files(known)
        if not change:
            return files
        # A run of format 1 has no commit, but the Hub's cache may have its files.
        if commit := files._cached_commit(known):
            return cls.find(config.model, config.trust_remote_code, commit)
        if config.allow_changed_base:
            notices.warn(
                "base-changed", f"The {change} of {files.name} changed since the run was trained."
            )
            return files
        remedy = "Name the run's commit in revision" if files.commit else "Put the original back"
        raise InputError(
            f"The base model has changed since the run was trained: {files.name} has other {change}"
            f" now, and an adapter fits only the model that it learned on. {remedy}, or pass"
            f" {how_to_name_model(files.name)} to use the model as it is now."
        )

    @classmethod
    def find(
        cls, name: str, trust_remote_code: bool = False, revision: str | None = None
    ) -> "ModelFiles":
        """Find a model in a folder or on the Hub, and fetch all of it but its weights."""
        patterns = [pattern for pattern in utils.DEFAULT_ALLOW_PATTERNS if pattern != WEIGHTS]
        with disable_progress_bars():
            folder = _find_folder(name, patterns, revision)
        try:
            config = utils.load_config(folder)
            check_trainable(config.get("model_type"))
            if "model_file" not in config and not _is_for_mlx_vlm(config):
                utils._get_classes(config)
        except InputError:
            raise
        except SystemExit:  # How mlx-lm says that a model's module lacks a package.
            raise InputError(
                f"{name} needs a further package. Install the one named above."
            ) from None
        except FileNotFoundError:
            raise InputError(f"{name} has no config.json. Name a model's own folder.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{folder / 'config.json'}: {first_line(error)}. Use a model that mlx-lm loads."
            ) from None
        commit = None if Path(name).is_dir() else folder.name  # So the Hub's cache names it.
        return cls(name, folder, config, trust_remote_code, commit=commit)

    @property
    def quantization(self) -> dict[str, Any] | None:
        """How the weights in the files are quantized, if they are."""
        return self.config.get("quantization") or self.setting("quantization_config")

    @property
    def has_tower(self) -> bool:
        return bool(self.config.get("vision_config"))

    def as_asked(self, settings: ModelSettings) -> "ModelFiles":
        """Have the model take images if `vision` is true, or if only mlx-vlm can load it."""
        is_only_way = settings.vision == "auto" and _is_for_mlx_vlm(self.config)
        if settings.vision is True or is_only_way:
            return self.for_images(settings)
        return self

    def for_images(
        self, settings: ModelSettings, image_registry: "ImageRegistry | None" = None
    ) -> "ModelFiles":
        if not self.has_tower:
            raise InputError(f"{self.name} has no vision tower, so it cannot take images.")
        require_mlx_vlm(f"To take images, {self.name}")
        from mlxtune.vision.image_registry import ImageRegistry
        from mlxtune.vision.processor import Processor

        if not image_registry:
            processor = Processor(
                self.folder, self.config, settings.image_processor_kwargs, self.trust_remote_code
            )
            image_registry = ImageRegistry(processor)
        return replace(self, image_registry=image_registry)

    def in_bits(self, bits: int | None) -> "ModelFiles":
        """Have the model quantized to `bits` as it loads, unless its files are so already."""
        if not bits or not self.quantization:
            return replace(self, q_bits=bits)
        if self.quantization.get("bits") != bits:
            raise InputError(
                f"q_bits is {bits}, but {self.name} is quantized already, in another way. Leave"
                " q_bits out, or name the model that this one was made from."
            )
        return self

    def load(self) -> tuple[nn.Module, Path | None]:
        folder = None if self.is_hollow else self.fetch_weights()
        if self.image_registry:
            model = self._load_for_images(folder, self.image_registry)
        elif folder:
            model = load_model(folder, self.trust_remote_code)
        else:
            model = hollow_model(self.config)
        if self.q_bits:
            model = quantized(model, self.q_bits)
        return model, folder

    def _load_for_images(self, folder: Path | None, image_registry: "ImageRegistry") -> nn.Module:
        from mlxtune.vision.loading import hollow_whole, language_side, load_whole

        def load() -> nn.Module:
            if not folder:
                return hollow_whole(self.config)
            with read_by("mlx-vlm", folder) as plain:
                return load_whole(plain, self.trust_remote_code)

        return language_side(load, self.config["model_type"], image_registry)

    def fetch_weights(self) -> Path:
        """Download the weights if they are not here yet, and return their folder."""
        if self.has_weights:
            return self.folder
        folder = _find_folder(self.name, utils.DEFAULT_ALLOW_PATTERNS, self.commit)
        if not any(folder.glob(WEIGHTS)):
            raise InputError(f"{self.name} has no {WEIGHTS}. Use a model that mlx-lm loads.")
        return folder

    @property
    def has_weights(self) -> bool:
        """Whether all of the weights are on this machine already."""
        names = [file.name for file in self.folder.glob(WEIGHTS)]
        shards = (re.search(r"-of-(\d+)", name) for name in names)
        return len(names) >= max((int(match[1]) for match in shards if match), default=1)

    @property
    def has_tokenizer(self) -> bool:
        return any(self.folder.glob("tokenizer*"))

    def identity(self) -> dict[str, str]:
        """Hash the config and samples of the weights, which tell models apart wherever they lie."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in sorted(self.fetch_weights().glob(WEIGHTS)):
            for sample in samples(path):
                digest.update(sample)
        return {"model": digest.hexdigest()}

    def record(self) -> BaseRecord:
        digest = hashlib.sha256()
        for path in sorted(path for name in _VOCABULARY_FILES for path in self.folder.glob(name)):
            if not is_sidecar(path):
                digest.update(path.read_bytes())
        weights = self.identity()["model"]
        return BaseRecord(commit=self.commit, weights=weights, vocabulary=digest.hexdigest())

    def _cached_commit(self, known: BaseRecord) -> str | None:
        """Look in the Hub's cache for a commit of this model with the files that a run knows."""
        if not self.commit:
            return None
        for folder in sorted(self.folder.parent.iterdir()):
            earlier = replace(self, folder=folder, commit=folder.name)
            is_whole = earlier.has_weights and (folder / "config.json").exists()
            if is_whole and not earlier._changed_files(known):
                return earlier.commit
        return None

    def _changed_files(self, known: BaseRecord) -> str | None:
        """Name the files that differ from those that a run knows, if any do."""
        now = self.record()
        if now.weights != known.weights:
            return "weights or config.json"
        return None if known.vocabulary in (None, now.vocabulary) else "tokenizer files"

    def version(self) -> str:
        """Return a text that changes with any write to the files that the model is built from."""
        paths = [*self.folder.glob(WEIGHTS), *self.folder.glob("*.py"), self.folder / "config.json"]
        stats = [path.stat() for path in sorted(paths)]
        stamps = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        facts: list[Any] = [self.config if self.is_hollow else self.identity(), stamps, self.q_bits]
        if self.image_registry:
            facts += [self.image_registry.processor.options, self.tokenizer_fingerprint()]
            facts += [version(package) for package in ("mlx-vlm", "pillow", "transformers")]
        return repr(facts)

    def tokenizer_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in sorted(self.folder.iterdir()):
            if path.suffix in _TOKENIZER_SUFFIXES and path.is_file() and not is_sidecar(path):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def tokenizer(self) -> Any:
        options: dict[str, Any] = {"trust_remote_code": self.trust_remote_code}
        template_file = self.folder / "chat_template.json"
        try:
            if self.image_registry and template_file.exists():
                options["chat_template"] = json.loads(template_file.read_bytes())["chat_template"]
            return utils.load_tokenizer(self.folder, options, self.config.get("eos_token_id"))
        except Exception as error:  # Each kind of tokenizer fails in its own way.
            raise InputError(
                f"{self.name}: its tokenizer does not load: {first_line(error)}. Check that the"
                " tokenizer's files are complete."
            ) from None


def check_trainable(model_type: Any) -> None:
    """Refuse an architecture that is known to have no gradient."""
    if reason := _UNTRAINABLE.get(model_type):
        raise InputError(f"{model_type} models cannot be trained: {reason}. Choose another.")


def _is_for_mlx_vlm(config: dict[str, Any]) -> bool:
    """Tell whether it is a vision model of which mlx-lm does not know even the language side."""
    if not config.get("vision_config") or "model_file" in config:
        return False
    try:
        utils._get_classes(config)
    except ValueError:
        return True
    return False


class ModelNotFoundError(InputError):
    """A name is of no model. The `reason` holds for any setting in which the name may stand."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"model: {reason}")
        self.reason = reason


def _find_folder(name: str, patterns: list[str], revision: str | None) -> Path:
    """Return the model's folder. From the Hub, the files that match `patterns` are fetched."""
    if not name:
        raise InputError(
            "No model is named, as in a run that was handed its model in Python. Name its folder"
            " in model."
        )
    path = Path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise ModelNotFoundError(f"{name} is a file. Name the folder that holds config.json.")
    if name.startswith((".", "/")) or len(path.parts) > 2:
        raise ModelNotFoundError(f"there is no folder {name}. Check the path.")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub's client passes on errors of its HTTP library.
        raise ModelNotFoundError(
            f"{name} is not a folder, and the Hub did not serve it ({first_line(error)})."
            " Check the name and the network; for a gated model, run `hf auth login`."
        ) from None
