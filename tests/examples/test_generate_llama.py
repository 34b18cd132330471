"""Generation on a tiny checkpoint. `examples/check_generation.py` uses the real one."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("flax.nnx", exc_type=ImportError)

from examples import chat, generate_llama, serve_llama
from tests.examples.tiny_llama import reference_logits, write_checkpoint

COUNT = 5
PROMPTS = [[3, 1, 4, 1], [2, 7], [5]]


def greedy(weights, prompt):
    tokens = list(prompt)
    for _ in range(COUNT):
        tokens.append(int(reference_logits(weights, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def test_prompts_of_three_lengths_are_continued_up_to_the_end_token(tmp_path):
    expected = [greedy(write_checkpoint(tmp_path), prompt) for prompt in PROMPTS]
    write_checkpoint(tmp_path, max_position_embeddings=512, eos_token_id=(end := expected[0][1]))
    expected = [row[: row.index(end) + 1] if end in row else row for row in expected]
    model, step = generate_llama.load(tmp_path, 4, COUNT)
    rows = step(model, np.array([[chat.PAD] * (4 - len(row)) + row for row in PROMPTS]))
    assert rows.tolist() == [row + [chat.PAD] * (COUNT - len(row)) for row in expected]
    assert len(set(map(len, expected))) > 1


def test_a_saved_folder_gives_the_same_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "WIDTHS", chat.WIDTHS[:1])  # each shape takes a second to compile
    write_checkpoint(tmp_path, max_position_embeddings=512, eos_token_id=0)
    questions, saved = ["the quick fox", "a dog"], str(tmp_path / "saved")
    options = ["--model", str(tmp_path), "--stages", "2", "--tokens", "3", "--save", saved]
    answers = generate_llama.run(generate_llama.parse_arguments([*questions, *options]))
    assert all(answers)
    assert serve_llama.run(serve_llama.parse_arguments([saved, *questions])) == answers


def test_serving_imports_no_model():
    code = "import sys, examples.serve_llama; sys.exit('flax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("stages", "count", "message"), [(1, 5, "--stages is 1"), (2, 300, "room for 256")]
)
def test_options_that_cannot_work_are_explained(tmp_path, stages, count, message):
    write_checkpoint(tmp_path, max_position_embeddings=512, eos_token_id=0)
    with pytest.raises(SystemExit, match=message):
        generate_llama.load(tmp_path, stages, count)
