"""The GPT-2 example on a tiny random checkpoint. `examples/check_gpt2.py` uses the real one."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import finetune_gpt2, gpt, gpt2_checkpoint, pretrained

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
LAYERS, WIDTH, HEADS, POSITIONS = 3, 8, 2, 12


def write_checkpoint(folder, prefix="transformer.", **settings):
    settings = {
        "model_type": "gpt2",
        "vocab_size": len(WORDS),
        "n_positions": POSITIONS,
        "n_embd": WIDTH,
        "n_head": HEADS,
        "n_layer": LAYERS,
        "resid_pdrop": 0.0,
        "layer_norm_epsilon": 1e-5,
    } | settings
    (folder / "config.json").write_text(json.dumps(settings))

    modules = {"ln_f": (WIDTH,)}
    for i in range(LAYERS):
        modules |= {
            f"h.{i}.ln_1": (WIDTH,),
            f"h.{i}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{i}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{i}.ln_2": (WIDTH,),
            f"h.{i}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{i}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    tensors = {prefix + n: 0.5 * random.standard_normal(s, np.float32) for n, s in shapes.items()}
    save_file(tensors, folder / "model.safetensors")

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def reference_logits(tensors, tokens):
    """GPT-2 in NumPy, straight from the file's tensors."""

    def linear(name, x):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def attend(q, k, v):
        weights = np.tril(np.exp(q @ k.T / np.sqrt(WIDTH / HEADS)))
        return weights / weights.sum(-1, keepdims=True) @ v

    h = tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
    for i in range(LAYERS):
        parts = np.hsplit(linear(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", h)), 3 * HEADS)
        heads = [attend(*parts[head::HEADS]) for head in range(HEADS)]
        h = h + linear(f"h.{i}.attn.c_proj", np.hstack(heads))
        x = linear(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", h))
        gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        h = h + linear(f"h.{i}.mlp.c_proj", gelu)
    return norm("ln_f", h) @ tensors["wte.weight"].T


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_loaded_checkpoint_computes_gpt2(tmp_path, prefix):
    write_checkpoint(tmp_path, prefix)
    config, params = gpt2_checkpoint.load(pretrained.locate(str(tmp_path)))
    tokens = np.array([3, 1, 4, 1, 5, 8, 2])
    forward = jax.jit(lambda p, x: gpt.logits(config, p, gpt.features(config, p, x)))
    tensors = {
        n.removeprefix(prefix): t for n, t in load_file(tmp_path / "model.safetensors").items()
    }
    expected = reference_logits(tensors, tokens)
    np.testing.assert_allclose(forward(params, tokens[None])[0], expected, atol=1e-4)


def test_fine_tuning_lowers_held_out_perplexity(tmp_path, capsys):
    write_checkpoint(tmp_path)
    text = " ".join(WORDS * 30)
    before, after = finetune_gpt2.run(
        tmp_path, text, steps=5, context=8, prompt="the quick", sample_length=5
    )
    assert after < before
    sample = capsys.readouterr().out.splitlines()[-1].split()
    assert sample[:2] == ["the", "quick"] and len(sample) == 7


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"model_type": "bert"}, [], "model_type='bert'"),
        ({"activation_function": "relu"}, [], "activation_function='relu'"),
        ({"n_layer": "3"}, [], 'n_layer="3". Give a number without quotes'),
        ({"resid_pdrop": "0.1"}, [], 'resid_pdrop="0.1". Give a number without quotes'),
        ({"n_head": 0}, [], "n_head=0. Give a whole number above 0"),
        ({"n_embd": 1.5}, [], "n_embd=1.5. Give a whole number"),
        ({"layer_norm_epsilon": float("nan")}, [], "epsilon=NaN. Give a number that is finite"),
        ({"n_layer": 4}, [], "no tensor h.3.ln_1.weight"),
        ({}, ["--context", "13"], "has 12 positions"),
        ({}, ["--context", "8", "--prompt", ""], "--prompt is empty"),
    ],
)
def test_what_cannot_work_is_explained(tmp_path, settings, arguments, message):
    write_checkpoint(tmp_path, **settings)
    with pytest.raises(SystemExit, match=message):
        finetune_gpt2.main(["--model", str(tmp_path), *arguments])


def test_a_folder_without_a_checkpoint_is_explained(tmp_path):
    with pytest.raises(SystemExit, match=r"lacks config\.json, model\.safetensors"):
        pretrained.locate(str(tmp_path))
