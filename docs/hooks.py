"""What the site adds to docs/, whose pages are written to be read on a git host too.

The README and the changelog become pages, and so does each file that a page links to outside
docs/. Each name that the reference lists gets its docstring.
"""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
FROM_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")
NAME = re.compile(r"`([\w.]+)`")
SPECIAL = {
    "torch.odeint": "torch.odeint.odeint",  # the shorter name is its module's too
    "de.EnsembleAnalysis": "de.EnsembleAnalysis\n    options: {members: false}",
    **{  # A solve makes these.
        f"de.{x}": f"de.{x}\n    options: {{merge_init_into_class: false}}"
        for x in ("Solver", "Solution", "EnsembleSolution", "Gradient")
    },
}


def page_of(path):
    # MkDocs leaves out folders whose names start with a dot.
    return FROM_THE_ROOT.get(path, f"source/{path.lstrip('.')}.md")


def listing(path):
    text, language = (ROOT / path).read_text("utf-8"), Path(path).suffix[1:]
    if language == "ipynb":
        cells = ((x["cell_type"], "".join(x["source"])) for x in json.loads(text)["cells"])
        return "\n\n".join(f"```python\n{x}\n```" if kind == "code" else x for kind, x in cells)
    return f"# {path}\n\n````{language}\n{text}````"


def on_files(files, config):
    for path, page in FROM_THE_ROOT.items():
        text = re.sub(r"\]\((?!http|#)", "](../", (ROOT / path).read_text("utf-8"))
        files.append(File.generated(config, page, content=text.replace("](../docs/", "](")))
    linked = {
        x for page in files.documentation_pages() for x in OUTSIDE.findall(page.content_string)
    }
    for path in sorted(linked - FROM_THE_ROOT.keys()):
        files.append(File.generated(config, page_of(path), content=listing(path)))


def with_docstrings(names):
    directives = (f"::: bridge.{SPECIAL.get(x, x)}" for x in NAME.findall(names[0]))
    return "\n\n".join([names[0], *directives, ""])


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "reference.md":
        markdown = re.sub(r"^- `.*(\n.+)*", with_docstrings, markdown, flags=re.MULTILINE)
    return OUTSIDE.sub(lambda link: f"]({page_of(link[1])}", markdown)


class ForUsers(griffe.Extension):
    def on_function(self, *, func, **_):
        # These parameters are there only to refuse what comes.
        unused = ("arguments", "keywords") if "arguments" in func.parameters else ("unknown",)
        func.parameters = griffe.Parameters(*(x for x in func.parameters if x.name not in unused))
        for parameter in func.parameters:
            parameter.annotation = None  # `u0, p, tspan` in a docstring would all get the first's
        if func.path == "bridge.solving.solve.solve":  # Its keywords are put in at import.
            func.docstring.value = inspect.getdoc(pkgutil.resolve_name("bridge.de:solve"))
        elif func.docstring:
            pointer = "\n**keywords\n    As in `de.solve`.\n"
            func.docstring.value = func.docstring.value.replace("\n**keywords\n", pointer)
