"""A tiny random Llama checkpoint in Hugging Face's format, and what it should compute."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "again"]
LAYERS, WIDTH, MLP_WIDTH, HEADS, KEY_VALUE_HEADS, HEAD_WIDTH = 6, 16, 24, 4, 2, 4
ROPE_BASE, EPSILON = 50, 1e-2
SETTINGS = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "max_position_embeddings": 12,
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_VALUE_HEADS,
    "rope_theta": ROPE_BASE,
    "rms_norm_eps": EPSILON,
    "tie_word_embeddings": True,
}
LAYER_SHAPES = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.k_proj": (KEY_VALUE_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.v_proj": (KEY_VALUE_HEADS * HEAD_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD_WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (MLP_WIDTH, WIDTH),
    "mlp.up_proj": (MLP_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
}


def write_checkpoint(folder, **changes):
    """Stores bfloat16, as real ones do, and returns the weights. None drops a setting."""
    settings = {name: value for name, value in (SETTINGS | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(settings))

    shapes = {"embed_tokens": (len(WORDS), WIDTH), "norm": (WIDTH,)}
    for index in range(LAYERS):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in LAYER_SHAPES.items()}
    random = np.random.default_rng(0)
    weights = {n: random.normal(0, 0.5, shape).astype(jnp.bfloat16) for n, shape in shapes.items()}
    save_file({f"model.{n}.weight": w for n, w in weights.items()}, folder / "model.safetensors")

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return {name: weight.astype(np.float64) for name, weight in weights.items()}


def reference_logits(weights, tokens):
    """Llama in NumPy, a head at a time, with RoPE as a product of complex numbers."""
    half = HEAD_WIDTH // 2
    turns = np.exp(1j * np.outer(range(len(tokens)), ROPE_BASE ** (-np.arange(half) / half)))

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON) * weights[name]

    def attend(q, k, v):
        q, k = ((x[:, :half] + 1j * x[:, half:]) * turns for x in (q, k))
        shares = np.tril(np.exp((q @ k.conj().T).real / np.sqrt(HEAD_WIDTH)))
        return shares / shares.sum(-1, keepdims=True) @ v

    def layer(prefix, h):
        def linear(name, x):
            return x @ weights[f"{prefix}.{name}_proj"].T

        x = norm(f"{prefix}.input_layernorm", h)
        q = np.hsplit(linear("self_attn.q", x), HEADS)
        k, v = (np.hsplit(linear(f"self_attn.{n}", x), KEY_VALUE_HEADS) for n in "kv")
        group = HEADS // KEY_VALUE_HEADS
        heads = [attend(q[i], k[i // group], v[i // group]) for i in range(HEADS)]
        h = h + linear("self_attn.o", np.hstack(heads))
        x = norm(f"{prefix}.post_attention_layernorm", h)
        gate = linear("mlp.gate", x)
        return h + linear("mlp.down", gate / (1 + np.exp(-gate)) * linear("mlp.up", x))

    h = weights["embed_tokens"][tokens]
    for index in range(LAYERS):
        h = layer(f"layers.{index}", h)
    return norm("norm", h) @ weights["embed_tokens"].T
