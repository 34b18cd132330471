"""The Llama and its loader on a tiny checkpoint. `examples/check_llama.py` uses the real one."""

import jax
import numpy as np
import pytest
from flax import nnx

import jipu
from examples import llama, llama_checkpoint, pretrained
from tests.examples.tiny_llama import LAYERS, ROPE_BASE, reference_logits, write_checkpoint

TOKENS = np.array([[3, 1, 4, 1, 5, 8, 2], [2, 7, 1, 8, 2, 8, 0]], np.int32)


def load(folder):
    return llama_checkpoint.load(folder, llama_checkpoint.read_config(folder))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE}},
    ],
    ids=["transformers 4", "transformers 5"],
)
def test_a_loaded_checkpoint_computes_llama(tmp_path, changes):
    weights = write_checkpoint(tmp_path, **changes)
    forward = jipu.jit(jipu.pipeline(llama.Llama.__call__, micro_batches=2))
    expected = [reference_logits(weights, row) for row in TOKENS]
    np.testing.assert_allclose(forward(load(tmp_path), TOKENS), expected, atol=1e-4)


def test_a_new_model_stacks_layers_that_differ(tmp_path):
    write_checkpoint(tmp_path)
    model = jax.jit(lambda: llama.Llama(llama_checkpoint.read_config(tmp_path), nnx.Rngs(0)))()
    assert {len(leaf) for leaf in jax.tree.leaves(model.layers)} == {LAYERS}
    assert len(np.unique(model.layers.mlp.up.kernel[...], axis=0)) == LAYERS
    assert np.isfinite(jax.jit(llama.loss)(model, TOKENS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"tie_word_embeddings": None}, "tie_word_embeddings=False"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling="),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_type='llama3'"),
        ({"rope_theta": "50"}, 'rope_theta="50". Give a number without quotes'),
        ({"hidden_size": None}, "does not set hidden_size"),
        ({"num_hidden_layers": LAYERS + 1}, f"no tensor layers.{LAYERS}"),
        ({"intermediate_size": 8}, r"mlp\.\w+\.weight .* has shape .*24.* calls for .*8"),
    ],
)
def test_a_checkpoint_that_cannot_work_is_explained(tmp_path, changes, message):
    write_checkpoint(tmp_path, **changes)
    with pytest.raises(SystemExit, match=message):
        load(tmp_path)


@pytest.mark.parametrize("name", pretrained.FILES)
def test_a_truncated_file_is_named(tmp_path, name):
    write_checkpoint(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:50])
    with pytest.raises(SystemExit, match=f"Cannot read .*{name}"):
        pretrained.load_tokenizer(tmp_path)
        load(tmp_path)
