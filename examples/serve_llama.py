"""Answer questions from what `examples.generate_llama --save` wrote, with none of the model's code.

Each question is a request of its own, and the Runtime joins those that wait into batches.
The weights take 0.5 GiB; allow 2 GiB of memory in all.
"""

import argparse
from pathlib import Path

import jipu
from examples import chat, pretrained, training

BATCH_TIMEOUT = 0.05  # seconds


def run(args: argparse.Namespace) -> list[str]:
    tokenizer = pretrained.load_tokenizer(args.folder)
    prompts = [chat.encode(tokenizer, [question]) for question in args.questions]
    answers = []
    with jipu.Runtime(args.folder / "model.jipu", batch_timeout=BATCH_TIMEOUT) as runtime:
        futures = [runtime.submit(prompt) for prompt in prompts]
        for question, future in zip(args.questions, futures, strict=True):
            answers.append(chat.decode(tokenizer, future.result()[0]))
            print(f"> {question}\n{answers[-1]}\n", flush=True)
    return answers


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="*", default=chat.QUESTIONS)
    parser.add_argument("--devices", type=training.positive, default=4, help="default: 4")
    return parser.parse_args(argv)


if __name__ == "__main__":
    arguments = parse_arguments()
    jipu.configure(devices=arguments.devices)
    run(arguments)
