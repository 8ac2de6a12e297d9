"""Results that print as plain, aligned text."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len


def format_table(rows: Iterable[Sequence[object]], align: str = "<>") -> list[str]:
    """Return indented lines. `align` has "<" or ">" for each column, and its last one repeats."""
    cells = [[f"{x:.6g}" if isinstance(x, float) else str(x) for x in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    alignments = align.ljust(len(widths), align[-1])
    return ["".join(map(_pad_cell, row, alignments, widths, strict=True)).rstrip() for row in cells]


def _pad_cell(cell: str, alignment: str, width: int) -> str:
    """Pad to `width` terminal columns, of which a character takes 0, 1 or 2."""
    return f"  {cell:{alignment}{width + len(cell) - cell_len(cell)}}"
