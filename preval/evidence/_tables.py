"""Format results for a terminal or a notebook, with user-supplied text escaped in both."""

import html
from collections.abc import Sequence

Table = Sequence[Sequence[str]]
"""A row of headings, and then the rows. The first column holds names."""

_MAX_NAME_LENGTH = 40


def format_display_name(name: object) -> str:
    """Escape control characters, and truncate a long name in the middle."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))
    half = _MAX_NAME_LENGTH // 2
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


class Displayable:
    """A result that is displayed as a sequence of paragraphs and tables."""

    def _build_sections(self) -> Sequence[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(
            section if isinstance(section, str) else _format_text_table(section)
            for section in self._build_sections()
        )

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{html.escape(section)}</p>"
            if isinstance(section, str)
            else _format_html_table(section)
            for section in self._build_sections()
        )


def _format_text_table(table: Table) -> str:
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
        for name, *cells in table
    )


def _format_html_table(table: Table) -> str:
    """Notebooks typeset anything between dollar signs, except in a code element."""
    head = "".join(f"<th>{html.escape(cell)}</th>" for cell in table[0])
    body = "".join(
        "<tr>" + "".join(f"<td><code>{html.escape(cell)}</code></td>" for cell in row) + "</tr>"
        for row in table[1:]
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
