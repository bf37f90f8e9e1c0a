"""What all our pages share: escaping, the spelling of figures, and scripts that are allowed by hash."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

from ..._core.version import __version__
from . import words

if TYPE_CHECKING:
    import jinja2

MAX_ROWS = 100  # in any one table or list


def page_template(source: str, styles: str, scripts: Sequence[str]) -> jinja2.Template:
    """Make a page's template. It may use those in our assets, and its `total_cost` sets costs' decimals."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    spellings = (words.label, words.code_spans, words.duration, words.percent, words.count, words.number)
    for spell in (*spellings, words.event_name, words.quantity, words.moment, words.plural):
        environment.filters[spell.__name__] = spell
    environment.filters["money"] = jinja2.pass_context(
        lambda page, value, total=None: words.money(value, total or page.get("total_cost"))
    )
    environment.globals.update(
        styles=styles,
        scripts=scripts,
        # The browser runs these scripts and no other, whatever a name in the run may hold.
        script_hashes=" ".join(f"'sha256-{_digest(script)}'" for script in scripts),
        version=__version__,
        max_rows=MAX_ROWS,
        absent=words.ABSENT,
    )
    return environment.from_string(source)


def asset(name: str, package: str = __package__) -> str:
    return (resources.files(package) / "assets" / name).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
