"""Builds the manual with Sphinx, from pages that must also read well in the repository.

So the pages link to each other's files, and the README is the front page.
"""

import re
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref

import patchprof

project, release = "patchprof", patchprof.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_show_copyright = False
html_theme_options = {"page_width": "1100px", "body_max_width": "none"}


# A table of pages in the README, and the line in bold above it
_GROUP = re.compile(r"^\*\*([^\n]+)\*\*\n\n=[ =]+\n(.+?)\n=", re.MULTILINE | re.DOTALL)


def _contents(group):
    caption, table = group
    entries = "".join(f"   {name}\n" for name in re.findall(r"<docs/([\w-]+)\.rst>", table))
    return f"\n.. toctree::\n   :hidden:\n   :caption: {caption}\n\n{entries}"


def _readme_as_front_page(app, page, source):
    if page == "index":
        readme = (Path(__file__).parents[1] / "README.rst").read_text(encoding="utf-8")
        contents = "".join(map(_contents, re.findall(_GROUP, readme)))
        source[0] = readme.replace("image:: docs/", "image:: ") + contents


def _link_pages(app, tree):
    """A link to a page's file becomes one that Sphinx resolves, and warns of if it cannot."""
    for link in list(tree.findall(nodes.reference)):
        if file := re.fullmatch(r"(?:docs/|\.\./)?([\w-]+)\.rst(#.*)?", link.get("refuri", "")):
            page = "index" if file[1] == "README" else file[1]
            options = {"refdomain": "std", "reftype": "doc", "refexplicit": True, "refwarn": True}
            link.replace_self(pending_xref("", *link.children, reftarget=page, **options))


def _skip_tuple_fields(app, what, name, member, skip, options):
    """The signature names them, and their docstrings say only "Alias for field number 0"."""
    return True if type(member).__name__ == "_tuplegetter" else None


def setup(app):
    app.connect("source-read", _readme_as_front_page)
    app.connect("doctree-read", _link_pages)
    app.connect("autodoc-skip-member", _skip_tuple_fields)
