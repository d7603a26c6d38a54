"""Tables as plain data, and their layout by `rich`, which is imported only for that."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

MIN_NAME_WIDTH = 20
ROOMY = 100  # columns of a terminal in which a table has two spaces between its own


class Column(NamedTuple):
    header: str
    is_number: bool = False  # it is aligned to the right
    is_name: bool = False  # it gives way first, and loses its start: "/model/blocks.1/conv" ends with what matters
    wraps: bool = False  # it gives way next


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]


def laid_out(table: Table, width: int) -> list[str]:
    """The header's line and the rows'. The cells are text, whatever markup they seem to hold."""
    import rich.table
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    gap = 2 if width >= ROOMY else 1
    headers = [column.header for column in table.columns]
    widths = [max(map(cell_len, cells)) for cells in zip(headers, *table.rows)]
    excess = max(sum(widths) + gap * (len(widths) - 1) - width, 0)
    grid = rich.table.Table(box=None, padding=(0, gap, 0, 0), pad_edge=False)
    for column in table.columns:
        justify: Literal["left", "right"] = "right" if column.is_number else "left"
        grid.add_column(column.header, justify=justify, no_wrap=not column.wraps, overflow="fold")
    for row in table.rows:
        cells = [
            _tail(cell, max(natural - excess, MIN_NAME_WIDTH)) if column.is_name else cell
            for column, natural, cell in zip(table.columns, widths, row)
        ]
        grid.add_row(*map(Text, cells))
    lines = Console(width=width, height=25).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _tail(name: str, width: int) -> str:
    """`rich` itself cuts only at the end."""
    from rich.cells import cell_len, set_cell_size

    return name if cell_len(name) <= width else "..." + set_cell_size(name[::-1], width - 3)[::-1]
