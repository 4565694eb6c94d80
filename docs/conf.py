"""Sphinx's settings for `make docs`. The site's root is the repository, and its home the README."""

import pkgutil
import re
from pathlib import Path

from sphinx.util import logging

import opdeck

ROOT = Path(__file__).parents[1]
RECORD = (ROOT / "tests/public_api.txt").read_text().splitlines()
PUBLIC_NAMES = {line.partition("(")[0] for line in RECORD if line.startswith("opdeck.")}

project = "opdeck"
release = opdeck.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "examples/*/README.md"]
exclude_patterns = [".*", "build", "dist"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]

html_theme = "furo"
html_title = f"opdeck {release}"
myst_heading_anchors = 4
default_role = "code"  # docstrings mark code with single backticks, as Markdown does
autodoc_default_options = {"members": True, "undoc-members": True, "inherited-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
suppress_warnings = ["myst.domains"]  # sphinx-argparse has no targets for Markdown links


def add_navigation(app, name, source):
    """Make the sidebar from the README's table of pages, so that their order stands once."""
    if name != root_doc:
        return
    table = source[0].partition("\n## Manual\n")[2]
    for caption, cell in re.findall(r"^\| ([^|]+) \| (\[.+) \|$", table, re.MULTILINE):
        pages = "\n".join(re.findall(r"\]\((\S+)\.(?:md|rst)\)", cell))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def skip_unlisted_members(app, kind, name, member, skip, options):
    """The reference shows what tests/public_api.txt promises, and nothing else."""
    owners = [app.env.current_document.autodoc_module, app.env.current_document.autodoc_class]
    if kind == "module":
        owners.pop()
    return ".".join([*owners, name]) not in PUBLIC_NAMES


def import_lazy_names(app):
    """autodoc lists a module with `dir`, which misses the names that `__getattr__` imports."""
    for name in ("opdeck", "opdeck.integrations.transformers"):
        module = pkgutil.resolve_name(name)
        vars(module).update({each: getattr(module, each) for each in module.__all__})


def warn_of_missing_names(app, env):
    """autodoc silently leaves out what it does not find."""
    for name in sorted(PUBLIC_NAMES - env.domains.python_domain.objects.keys()):
        logging.getLogger(__name__).warning("the API reference lacks %s", name)


def setup(app):
    app.connect("builder-inited", import_lazy_names)
    app.connect("env-check-consistency", warn_of_missing_names)
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_unlisted_members)
