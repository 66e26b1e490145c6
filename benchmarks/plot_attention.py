"""Draws the ratios in a table that attention.py printed, as SVG on standard output."""

import argparse
import itertools
import math
import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, ROW = 720, 250, 690, 50, 19
PASSES = {"forward": "#0072b2", "backward": "#d55e00"}


def first_table(text: str) -> list[list[str]]:
    """Its header and rows, as cells."""
    lines = itertools.dropwhile(lambda line: not line.startswith("| Case | b | s |"), text.splitlines())
    rows = itertools.takewhile(lambda line: line.startswith("|"), lines)
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows if "---" not in row]


def label(x: float, y: float, words: str, anchor: str, colour: str = "#222222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def draw(header: list[str], rows: list[list[str]]) -> str:
    columns = [index for index, title in enumerate(header) if title == "ratio"]
    ratios = [[float(row[column]) for column in columns] for row in rows]
    everything = [1.0, *itertools.chain(*ratios)]
    tenths = range(math.floor(10 * min(everything)), math.floor(10 * max(everything)) + 2)
    bottom = TOP + ROW * len(rows)

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (10 * ratio - tenths[0]) / (len(tenths) - 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(LEFT, 28, f"Speed over {header[columns[0] - 1]}", "start"),
        *(label(RIGHT - 70 + 70 * i, 28, name, "end", PASSES[name]) for i, name in enumerate(PASSES)),
    ]
    for tenth in tenths:
        x, colour = x_of(tenth / 10), "#222222" if tenth == 10 else "#e4e4e4"
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(label(x, bottom + 18, f"{tenth / 10:.1f}x", "middle"))
    for index, ((name, _, seq, _, dims, causal, *_), pair) in enumerate(zip(rows, ratios, strict=True)):
        y = TOP + ROW * index
        words = [name] * (name != "grid") + [f"d {dims.partition('/')[0]}", f"s {seq}"]
        parts.append(label(LEFT - 10, y + 11, ", ".join(words + ["causal"] * (causal == "yes")), "end"))
        for place, (ratio, colour) in enumerate(zip(pair, PASSES.values(), strict=True)):
            bar = f"M{x_of(1):.0f} {y + 3 + 7 * place}H{x_of(ratio):.0f}"
            parts.append(f'<path d="{bar}" stroke="{colour}" stroke-width="6"/>')
    return "\n".join([*parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="any text that holds the table")
    path = parser.parse_args().file
    try:
        header, *rows = first_table(path.read_text())
        print(draw(header, rows))
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except (ValueError, IndexError):
        sys.exit(f"error: {path} has no whole table of attention.py's")


if __name__ == "__main__":
    main()
