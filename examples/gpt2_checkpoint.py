"""Read a Hugging Face GPT-2 checkpoint into the model of `examples.gpt`."""

from pathlib import Path

from examples import gpt, pretrained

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


def load(folder: Path) -> tuple[gpt.Config, gpt.Params]:
    """The model, cut into four stages, and its float32 weights on the host."""
    settings = pretrained.Settings(folder)
    settings.require(SUPPORTED)
    layers = settings.count("n_layer")
    config = gpt.Config(
        vocabulary=settings.count("vocab_size"),
        context=settings.count("n_positions"),
        width=settings.count("n_embd"),
        heads=settings.count("n_head"),
        layers=layers,
        # The output projection costs as much as several layers, so it gets a stage to itself.
        cuts=(layers // 3, 2 * layers // 3, layers),
        dropout=settings.number("resid_pdrop"),
        norm_epsilon=settings.number("layer_norm_epsilon"),
    )

    tensor = pretrained.load_tensors(folder, "transformer.")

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
