"""Settings for `make docs`, which builds the manual with Sphinx."""

import inspect
import re

import downslope

project, release = "downslope", downslope.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "downslope", False
myst_heading_anchors = 3
default_role = "code"
smartquotes = False  # They would turn the dashes and quotes of formulas into prose.
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_inherit_docstrings, autodoc_member_order, autodoc_typehints = False, "bysource", "none"
napoleon_use_param, napoleon_use_ivar = False, True
toc_object_entries_show_parents = "hide"

_PARTS_OF_FUSED = "_base", "_stepping", "_backward", "_averaging", "_loading"
_SHARED = "downslope.optimizers._base", *(f"downslope.torch.{part}" for part in _PARTS_OF_FUSED)

# Code, and the stars of an argument such as **shared, stay as they are.
_CODE_OR_MARKUP = re.compile(r"(`[^`]*`|^\s*\*+\w+:)|([|*])")


def keep_formulas_as_text(app, what, name, item, options, lines):
    """To reStructuredText, |r| is a substitution and *args is an emphasis without an end."""
    is_example = False
    for at, line in enumerate(lines):
        is_example = line.lstrip().startswith(">>>") or (is_example and bool(line))
        if not is_example:
            lines[at] = _CODE_OR_MARKUP.sub(lambda found: found[1] or "\\" + found[2], line)


def skip_what_is_described_elsewhere(app, what, name, member, skip, options):
    """Other libraries' objects, and the methods that every optimizer has from its base."""
    member = inspect.unwrap(getattr(member, "fget", member))
    home = getattr(member, "__module__", None) or ""
    if (callable(member) or inspect.isgetsetdescriptor(member)) and not home.startswith(
        "downslope"
    ):
        return True
    current = app.env.temp_data.get("autodoc:class")
    is_shared = home in _SHARED
    return skip or (
        is_shared and "." in member.__qualname__ and current not in ("Optimizer", "AdamW")
    )


def setup(app):
    app.connect(
        "autodoc-process-docstring", keep_formulas_as_text, priority=100
    )  # Before napoleon.
    app.connect("autodoc-skip-member", skip_what_is_described_elsewhere)
