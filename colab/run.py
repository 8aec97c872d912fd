"""`python colab/run.py NOTEBOOK ... --out DIR`: runs notebooks without Jupyter."""

import argparse
import itertools
import json
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt


def run(notebook: Path, out: Path) -> dict:
    """Runs the code cells in order, saves each figure in `out`, and returns the variables."""
    out.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)

    def save() -> None:
        plt.savefig(out / f"{notebook.stem}_{next(numbers)}.png", dpi=110)
        plt.close()

    variables = {"__name__": __name__}
    plt.switch_backend("agg")
    with mock.patch.object(plt, "show", save):
        for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                exec(
                    compile("".join(cell["source"]), f"{notebook}:{cell['id']}", "exec"), variables
                )
    return variables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("results"), help="for the figures")
    args = parser.parse_args()
    for notebook in args.notebooks:
        run(notebook, args.out)
