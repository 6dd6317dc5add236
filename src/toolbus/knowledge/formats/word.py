"""Word: a section for each heading, then the headers and footers. A Word file does not record its pages."""

import io
from collections.abc import Iterator

import mammoth

from toolbus.knowledge.formats import html
from toolbus.knowledge.formats.office import Package
from toolbus.knowledge.formats.sections import Gap, Section

_STYLES = "p[style-name='Title'] => h1:fresh"
# The parts whose text mammoth leaves out.
_OTHER_PARTS = {
    "header": ("header",),
    "footer": ("footer",),
    "comments": ("comments",),
    "charts and diagrams": ("chart", "diagramData"),
}


def document(data: bytes) -> Iterator[Section | Gap]:
    package = Package(data)
    converted = mammoth.convert_to_html(
        io.BytesIO(data), style_map=_STYLES, include_embedded_style_map=False, convert_image=lambda image: []
    )
    yield from html.sections(converted.value)
    for location, kinds in _OTHER_PARTS.items():
        if text := package.related_text(package.main, *kinds):
            yield Section("", f"{text}\n\n", location=location)
    if any("element was ignored" in each.message and "oMath" in each.message for each in converted.messages):
        yield Gap("Its equations are not read. Save a copy as PDF to have their text indexed.")
