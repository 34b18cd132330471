"""Read a Hugging Face GPT-2 checkpoint into the model of `examples.gpt`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples import gpt

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
LAYER_NAMES = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
# The format allows other values of these, which `examples.gpt` does not implement.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def locate(model: str) -> Path:
    """The folder that holds a model, given as a folder or as a name on the Hugging Face Hub."""
    folder = Path(model)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(model, allow_patterns=FILES))
        except (OSError, ValueError) as error:
            raise SystemExit(f"{model} is not a folder, and fetching it failed: {error}") from None
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise SystemExit(f"{model} lacks {', '.join(missing)}. Name a GPT-2 checkpoint.")
    return folder


def load_tokenizer(folder: Path) -> Any:
    """An object with `encode(text).ids` and `decode(ids)`."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # tokenizers 1.0 moved both methods to a compiled form; transformers still installs 0.x.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def load(folder: Path) -> tuple[gpt.Config, gpt.Params]:
    """The model, cut into four stages, and its float32 weights on the host."""
    settings = json.loads((folder / "config.json").read_text())
    for name, value in SUPPORTED.items():
        if settings.get(name, value) != value:
            raise SystemExit(f"{folder} has {name}={settings[name]!r}; only {value!r} works here.")
    layers = settings["n_layer"]
    config = gpt.Config(
        vocabulary=settings["vocab_size"],
        context=settings["n_positions"],
        width=settings["n_embd"],
        heads=settings["n_head"],
        layers=layers,
        # The output projection costs as much as several layers, so it gets a stage to itself.
        cuts=(layers // 3, 2 * layers // 3, layers),
        dropout=settings["resid_pdrop"],
        norm_epsilon=settings["layer_norm_epsilon"],
    )

    path = folder / "model.safetensors"
    try:
        tensors = {name.removeprefix("transformer."): t for name, t in load_file(path).items()}
    except SafetensorError as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None

    def tensor(name: str) -> np.ndarray:
        if name not in tensors:
            raise SystemExit(f"{path} has no tensor {name}, which its config.json calls for.")
        return np.asarray(tensors[name], np.float32)

    def module(name: str) -> gpt.Params:
        return {"weight": tensor(f"{name}.weight"), "bias": tensor(f"{name}.bias")}

    return config, {
        "embedding": tensor("wte.weight"),
        "positions": tensor("wpe.weight"),
        "layers": [
            {ours: module(f"h.{index}.{theirs}") for ours, theirs in LAYER_NAMES.items()}
            for index in range(layers)
        ],
        "final_norm": module("ln_f"),
    }
