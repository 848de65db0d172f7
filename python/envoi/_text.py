"""Keeps text that came from a model or a file from being taken for anything else."""

import unicodedata

#: Controls, format marks such as those that reverse text, surrogates, and line separators.
_ACTIVE = ("Cc", "Cf", "Cs", "Zl", "Zp")
#: Persian, the Indic scripts and emoji are spelled with these.
_JOINERS = "\u200c\u200d"


def plain(text: str, keep: str = "") -> str:
    """Spells out as an escape each character that a terminal would act on, but those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _ACTIVE and character not in keep + _JOINERS
        else character
        for character in text
    )


def table(rows: list[list[str]], right: tuple[int, ...] = ()) -> list[str]:
    """A line for each row, with the cells in columns. Those at `right` are aligned right."""
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column in right else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
