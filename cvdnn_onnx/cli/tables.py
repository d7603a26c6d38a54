"""Tables as plain data, and their layout by `rich`, which is imported only for that."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

MIN_NAME_WIDTH = 23
ROOMY = 100  # columns of a terminal in which a table has two spaces between its own


class Column(NamedTuple):
    header: str
    is_number: bool = False  # it is aligned to the right
    is_name: bool = False  # it gives way first, and loses its start: "/model/blocks.1/conv" ends with what matters
    wraps: bool = False  # it gives way next
    tight_width: int | None = None  # outside a roomy terminal, longer cells lose their end


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]


def laid_out(table: Table, width: int) -> list[str]:
    """The header's line and the rows'. The cells are text, whatever markup they seem to hold."""
    import rich.table
    from rich.console import Console
    from rich.text import Text

    gap = 2 if width >= ROOMY else 1
    widths = _widths(table, width, gap)
    grid = rich.table.Table(box=None, padding=(0, gap, 0, 0), pad_edge=False)
    for column in table.columns:
        justify: Literal["left", "right"] = "right" if column.is_number else "left"
        grid.add_column(column.header, justify=justify, no_wrap=not column.wraps, overflow="fold")
    for row in table.rows:
        grid.add_row(*[Text(_cut(cell, column, most)) for cell, column, most in zip(row, table.columns, widths)])
    lines = Console(width=width, height=25).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _widths(table: Table, width: int, gap: int) -> list[int]:
    """The most that a cell of each column may take."""
    from rich.cells import cell_len

    widths = []
    for index, column in enumerate(table.columns):
        longest = max(cell_len(cell) for cell in (column.header, *(row[index] for row in table.rows)))
        widths.append(min(longest, column.tight_width) if column.tight_width and width < ROOMY else longest)
    excess = max(sum(widths) + gap * (len(widths) - 1) - width, 0)
    return [max(n - excess, MIN_NAME_WIDTH) if column.is_name else n for column, n in zip(table.columns, widths)]


def _cut(cell: str, column: Column, width: int) -> str:
    """`rich` itself cuts only at the end."""
    from rich.cells import cell_len, set_cell_size

    if cell_len(cell) <= width:
        return cell
    if column.is_name:
        return ".." + set_cell_size(cell[::-1], width - 2)[::-1]
    return set_cell_size(cell, width - 2) + ".."
