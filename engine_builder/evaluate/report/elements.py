"""Build HTML as an element tree, so that user text is always escaped."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from quantrt.console import printable

Content = Element | str | None

_MAX_TEXT = 600


def tag(name: str, /, *children: Content, **attributes: object) -> Element:
    """Create an element. `class_` and `aria_label` become `class` and `aria-label`; None is skipped."""
    element = Element(
        name, {key.rstrip("_").replace("_", "-"): _text(str(value)) for key, value in attributes.items()}
    )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + _text(child)
        elif child:
            element.text = (element.text or "") + _text(child)
    return element


def section(title: str, *children: Content) -> Element:
    return tag("section", tag("h2", title), *children)


def remark(text: str) -> Element:
    return tag("p", text, class_="remark")


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", heading) for heading in headings)))
    return tag("table", head, tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows)))


def name_list(names: Sequence[str], limit: int) -> Element:
    more = tag("li", f"and {len(names) - limit} more in manifest.json") if len(names) > limit else None
    return tag("ul", *(tag("li", tag("code", name)) for name in names[:limit]), more, class_="names")


def _text(text: str) -> str:
    if len(text) > _MAX_TEXT:  # Fused nodes can be named by hundreds of their parts.
        text = f"{text[: _MAX_TEXT // 2]}…{text[-_MAX_TEXT // 2 :]}"
    return printable(text)
