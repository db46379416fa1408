"""Write gallery.md from examples/, after running the examples that are named, for their pictures.

python docs/gallery.py examples/patients.py docs/tutorial.md
"""

import ast
import contextlib
import io
import json
import re
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent
DPI, COLOURS = 64, 64  # enough for a plot, at about 15 kB


def read(example):
    """Its description and its code."""
    text = example.read_text("utf-8")
    if example.suffix == ".py":
        return ast.get_docstring(ast.parse(text)), text
    if example.suffix == ".md":
        return "", "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    cells = [(x["cell_type"], "".join(x["source"])) for x in json.loads(text)["cells"]]
    return cells[0][1].partition("\n\n")[2], "\n".join(x for kind, x in cells if kind == "code")


def picture(example):
    return f"images/{example.stem}.png"


def draw(example):
    import matplotlib.pyplot as plt
    from PIL import Image

    code = read(example)[1]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(compile(code, example.name, "exec"), {"__name__": "__main__"})
    plt.savefig(drawn := io.BytesIO(), dpi=DPI, bbox_inches="tight")
    plt.close("all")
    small = Image.open(drawn).convert("RGB").quantize(COLOURS, Image.Quantize.FASTOCTREE)
    small.save(DOCS / picture(example), optimize=True)


def page():
    parts = [
        "# Gallery",
        "Each is a whole program in `examples/`, which the tests run. "
        '`pip install ".[data,plot,scipy]"` serves\nall but those that import torch or NumPyro.',
    ]
    for example in sorted((DOCS.parent / "examples").glob("*.*")):
        description, code = read(example)
        parts += [f"## [{example.name}](../examples/{example.name})", description]
        if "matplotlib" in code or ".plot(" in code:
            parts.append(f"![What {example.name} draws]({picture(example)})")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        draw(Path(name))
    (DOCS / "gallery.md").write_text(page(), "utf-8")
