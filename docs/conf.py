"""How Sphinx builds the site. The pages are Markdown that also reads well in a checkout."""

project = html_title = "pacx"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
highlight_language = "text"
myst_heading_anchors = 3

default_role = "literal"  # as Markdown reads the docstrings' backticks
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
