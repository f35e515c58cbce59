"""Makes the README the site's first page. Links stay as they work in a checkout."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Any, config: Any) -> Any:
    def add(name: str, text: str) -> None:
        listed = InclusionLevel.INCLUDED if name in PAGES.values() else InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, name, content=text, inclusion=listed))

    for source, name in PAGES.items():
        add(name, (ROOT / source).read_text("utf-8").replace("](docs/", "]("))
    for path in [ROOT / "LICENSE", *ROOT.glob("examples/*.py")]:
        language = "python" if path.suffix == ".py" else "text"
        listing = f"# {path.name}\n\n````{language}\n{path.read_text('utf-8')}````\n"
        add(f"{path.relative_to(ROOT).as_posix()}.md", listing)
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    for source, name in PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{re.escape(source)}", f"]({name}", markdown)
    return re.sub(r"\]\((?:\.\./)?(LICENSE|examples/\w+\.py)\)", r"](\1.md)", markdown)
