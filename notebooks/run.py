"""Runs the notebooks, each in a kernel and a temporary folder of its own.

No file changes, unless --refresh is given.
"""

import argparse
import copy
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

FOLDER = Path(__file__).resolve().parent
START_JAX = "import jax\njax.config.update('jax_num_cpu_devices', 1)\njax.devices()"
SECONDS_FOR_A_CELL = 300


def execute(notebook: nbformat.NotebookNode) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
        NotebookClient(
            notebook,
            config=Config(KernelManager=sockets),
            timeout=SECONDS_FOR_A_CELL,
            record_timing=False,
            coalesce_streams=True,
            resources={"metadata": {"path": folder}},
        ).execute()


def in_used_kernel(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code" for _ in range(2)]
    cells = [nbformat.v4.new_code_cell(source) for source in (START_JAX, *sources)]
    return nbformat.v4.new_notebook(cells=cells, metadata=copy.deepcopy(notebook.metadata))


def store(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Writes the notebook with its outputs, unless they say where it was run."""
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.pop("widgets", None)
    text = nbformat.writes(notebook)
    for local in FOLDER.parent, Path.home(), sys.prefix, tempfile.gettempdir():
        if f"{local}/" in text:
            raise SystemExit(f"An output of {path.name} holds a path in {local}.")
    path.write_text(text + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="by default, all")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--refresh", action="store_true", help="store the new outputs")
    modes.add_argument(
        "--used-kernel",
        action="store_true",
        help="start JAX with one device first, and run every cell twice",
    )
    arguments = parser.parse_args()
    for path in arguments.files or sorted(FOLDER.glob("*.ipynb")):
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        execute(in_used_kernel(notebook) if arguments.used_kernel else notebook)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        if arguments.refresh:
            store(notebook, path)


if __name__ == "__main__":
    main()
