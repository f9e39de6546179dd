"""What a panel shows, as HTML that needs no kernel and no script."""

import base64
import html
from collections.abc import Mapping, Sequence

from ._figure import Spot

_TYPES = {"csv": "text/csv", "svg": "image/svg+xml", "pdf": "application/pdf"}

LIVE_STYLE = """<style>
.embkit-figure {position: relative; max-width: 860px; line-height: 0}
.embkit-figure img {width: 100%}
.embkit-spot {
  position: absolute; height: 14px; margin: -7px; padding: 0 7px; box-sizing: content-box;
}
.embkit-spot:hover::after {
  content: attr(data-tip); white-space: pre; position: absolute; left: 0; top: 16px; z-index: 1;
  padding: 3px 6px; border: 1px solid #888; border-radius: 3px; pointer-events: none;
  background: white; color: black; font-size: 12px; line-height: 1.3;
}
.embkit-spot.embkit-right:hover::after {left: auto; right: 0}
.embkit-spot.embkit-low:hover::after {top: auto; bottom: 16px}
.embkit-panel input[type=number] {width: 8em}
</style>"""

# A kernel that is running a cell hears no widget. So this Stop asks JupyterLab to interrupt it.
INTERRUPT_BUTTON = (
    '<button class="jupyter-widgets jupyter-button widget-button" title="Interrupt the kernel" '
    'data-commandlinker-command="kernelmenu:interrupt"><i class="fa fa-stop"></i>Stop</button>'
)

# A saved result follows its panel's widget. While that widget lives, it shows the result itself.
# Once its kernel has gone, JupyterLab would show an error in its place.
_SAVED_STYLE = """<style>
body:has(.embkit-live-{name}) .embkit-saved-{name} {{display: none}}
.jp-OutputArea-child:has(> .jupyter-widgets):not(:has(.embkit-panel))\
:has(+ .jp-OutputArea-child .embkit-saved-{name}) {{display: none}}
</style>"""


def _address(data: bytes, suffix: str) -> str:
    return f"data:{_TYPES[suffix]};base64,{base64.b64encode(data).decode()}"


def text(words: str) -> str:
    style = "margin: 0; line-height: 1.3; white-space: pre-wrap; background: none"
    return f'<pre style="{style}">{html.escape(words)}</pre>' if words else ""


def error(sentence: str, details: str = "") -> str:
    """In the theme's own text colour, which is readable whether that is dark or light."""
    style = "border-left: 4px solid #D55E00; padding-left: 8px; line-height: 1.5"
    folded = f"<details><summary>Details</summary>{text(details)}</details>" if details else ""
    return f'<div style="{style}">{html.escape(sentence)}{folded}</div>'


def _spot(spot: Spot) -> str:
    # A tip opens towards the middle, so that it stays inside the figure.
    sides = " embkit-right" * bool(spot.left > 0.5) + " embkit-low" * bool(spot.top > 0.3)
    place = f"left: {spot.left:.2%}; top: {spot.top:.2%}; width: {spot.right - spot.left:.2%}"
    tip = html.escape(spot.text)
    return f'<div class="embkit-spot{sides}" style="{place}" data-tip="{tip}"></div>'


def figure(svg: bytes, description: str, spots: Sequence[Spot] = ()) -> str:
    image = f'<img src="{_address(svg, "svg")}" alt="{html.escape(description)}">'
    return f'<div class="embkit-figure">{image}{"".join(map(_spot, spots))}</div>'


def downloads(name: str, files: Mapping[str, bytes]) -> str:
    style = "color: var(--jp-content-link-color); text-decoration: underline"
    links = [
        f'<a download="{html.escape(name)}.{suffix}" href="{_address(data, suffix)}" '
        f'style="{style}">{suffix.upper()}</a>'
        for suffix, data in files.items()
    ]
    return f"<div>Download: {', '.join(links)}</div>"


def saved(name: str, content: str) -> str:
    """What stays in the notebook's file."""
    return f'{_SAVED_STYLE.format(name=name)}<div class="embkit-saved-{name}">{content}</div>'
