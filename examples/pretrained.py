"""Find a Hugging Face checkpoint and read its files, whatever the model."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16, in which many weights are stored)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Settings(dict[str, Any]):
    """A checkpoint's config.json."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.json"
        try:
            super().__init__(json.loads(self.path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise SystemExit(f"Cannot read {self.path}: {error}. Fetch it again.") from None

    def __missing__(self, name: str) -> Any:
        raise SystemExit(f"{self.path} does not set {name}. Add it, or name another model.")

    def count(self, name: str, default: int | None = None) -> int:
        """Returns a setting that is a whole number above zero."""
        value = self.number(name, default)
        if value < 1 or value % 1:
            raise SystemExit(f"{self.path} has {name}={self[name]}. Give a whole number above 0.")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        """Returns a setting that is a number, or any `default` if it is absent or null."""
        value = default if default is not None and self.get(name) is None else self[name]
        if type(value) not in (int, float) or not 0 <= value < 2**63:
            fix = "without quotes" if isinstance(value, str) else "that is finite and not negative"
            raise SystemExit(f"{self.path} has {name}={json.dumps(value)}. Give a number {fix}.")
        return float(value)

    def require(self, supported: Mapping[str, Any]) -> None:
        """Refuses any of these settings that is given with another value."""
        for name, value in supported.items():
            if self.get(name, value) != value:
                raise SystemExit(
                    f"{self.path} has {name}={self[name]!r}; only {value!r} works here."
                )


def add_model_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--model", default=default, help="a Hugging Face name, or a folder")


def locate(model: str) -> Path:
    """The folder that holds a model, given as a folder or as a name on the Hugging Face Hub."""
    folder = Path(model)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(model, allow_patterns=FILES))
        except (OSError, ValueError) as error:
            raise SystemExit(f"{model} is not a folder, and fetching it failed: {error}") from None
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise SystemExit(f"{model} lacks {', '.join(missing)}. Name a whole checkpoint.")
    return folder


def load_tensors(folder: Path, prefix: str) -> Callable[[str], np.ndarray]:
    """A function that gives a tensor in float32, by its name without `prefix`."""
    path = folder / "model.safetensors"
    try:
        tensors = {name.removeprefix(prefix): t for name, t in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Fetch it again.") from None

    def tensor(name: str) -> np.ndarray:
        if name not in tensors:
            raise SystemExit(f"{path} has no tensor {name}, which its config.json calls for.")
        return np.asarray(tensors[name], np.float32)

    return tensor


def load_tokenizer(folder: Path) -> Any:
    """An object with `encode(text).ids` and `decode(ids)`."""
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise SystemExit(f"Cannot read {path}: {error}. Fetch it again.") from None
    return ready(tokenizer)


def ready(tokenizer: Tokenizer) -> Any:
    """Returns `tokenizer` in the form that has `encode` and `decode`."""
    # tokenizers 1.0 moved both methods to a compiled form; transformers still installs 0.x.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def tokenize(tokenizer: Any, text: str) -> np.ndarray:
    return np.array(tokenizer.encode(text).ids, np.int32)
