"""Read a Hugging Face Llama checkpoint, such as SmolLM2, into the model of `examples.llama`."""

from pathlib import Path

import jax
import numpy as np
from flax import nnx

from examples import llama, pretrained

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTER_NAMES = {"embedding": "embed_tokens", "norm": "norm"}
LAYER_NAMES = {
    "layers.attention_norm": "input_layernorm",
    "layers.attention.query": "self_attn.q_proj",
    "layers.attention.key": "self_attn.k_proj",
    "layers.attention.value": "self_attn.v_proj",
    "layers.attention.out": "self_attn.o_proj",
    "layers.mlp_norm": "post_attention_layernorm",
    "layers.mlp.gate": "mlp.gate_proj",
    "layers.mlp.up": "mlp.up_proj",
    "layers.mlp.down": "mlp.down_proj",
}
# The format allows other values of these, which `examples.llama` does not implement.
SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_type": "default",
}


def read_config(folder: Path) -> llama.Config:
    settings = pretrained.Settings(folder)
    settings.update(settings.get("rope_parameters") or {})  # where transformers 5 writes RoPE's
    settings.setdefault("tie_word_embeddings", False)
    settings.require(SUPPORTED)
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    return llama.Config(
        vocabulary=settings.count("vocab_size"),
        context=settings.count("max_position_embeddings"),
        layers=settings.count("num_hidden_layers"),
        width=width,
        mlp_width=settings.count("intermediate_size"),
        heads=heads,
        key_value_heads=settings.count("num_key_value_heads", heads),
        head_width=settings.count("head_dim", max(1, width // heads)),
        rope_base=settings.number("rope_theta", 10_000),
        norm_epsilon=settings.number("rms_norm_eps"),
    )


def load(folder: Path, config: llama.Config) -> llama.Llama:
    """The model, with its float32 weights on the host."""
    tensor = pretrained.load_tensors(folder, "model.")

    def checked(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (found := tensor(f"{name}.weight")).shape != shape:
            raise SystemExit(
                f"{name}.weight in {folder} has shape {found.shape}, but config.json calls for "
                f"{shape}. Take both files from the same model."
            )
        return found

    def weight(path: jax.tree_util.KeyPath, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        # A path ends with the parameter's name within its module, and then "value".
        module = jax.tree_util.keystr(path[:-2], simple=True, separator=".")
        if module in OUTER_NAMES:
            return checked(OUTER_NAMES[module], wanted.shape)
        # PyTorch stores a matrix as [outputs, inputs].
        names = (f"layers.{index}.{LAYER_NAMES[module]}" for index in range(config.layers))
        return np.stack([checked(name, wanted.shape[:0:-1]).T for name in names])

    return jax.tree.map_with_path(weight, jax.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0))))
