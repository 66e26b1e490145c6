"""Bar charts of ratios, as SVG, from the Markdown tables that the benchmarks print."""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, ROW = 720, 250, 690, 50, 19
COLOURS = ("#0072b2", "#d55e00")

Table = list[list[str]]


def tables(text: str) -> Iterator[Table]:
    """Each one's header and rows, as cells."""
    for is_table, lines in itertools.groupby(text.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            yield [[cell.strip() for cell in line[1:-1].split("|")] for line in lines if "---" not in line]


def label(x: float, y: float, words: str, anchor: str, colour: str = "#222222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def draw(title: str, series: Sequence[str], rows: Sequence[tuple[str, list[float]]], step: int = 1) -> str:
    """A row has a bar from 1 for each series, or none if it is a heading. Ticks are `step` tenths apart."""
    everything = [1.0, *(ratio for _, ratios in rows for ratio in ratios)]
    lowest, highest = (math.floor(10 * end(everything) / step) for end in (min, max))
    tenths = range(lowest * step, (highest + 2) * step, step)
    bottom = TOP + ROW * len(rows)

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (10 * ratio - tenths[0]) / (tenths[-1] - tenths[0])

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(LEFT, 28, title, "start"),
        *(label(RIGHT - 70 + 70 * i, 28, name, "end", COLOURS[i]) for i, name in enumerate(series)),
    ]
    for tenth in tenths:
        x, colour = x_of(tenth / 10), "#222222" if tenth == 10 else "#e4e4e4"
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(label(x, bottom + 18, f"{tenth / 10:.1f}x", "middle"))
    for index, (words, ratios) in enumerate(rows):
        y = TOP + ROW * index
        text = label(LEFT - 10, y + 11, words, "end")
        parts.append(text if ratios else f'<g font-weight="bold">{text}</g>')
        for place, ratio in enumerate(ratios):
            bar = f"M{x_of(1):.0f} {y + 3 + 7 * place}H{x_of(ratio):.0f}"
            parts.append(f'<path d="{bar}" stroke="{COLOURS[place]}" stroke-width="6"/>')
    return "\n".join([*parts, "</svg>"])


def print_chart(description: str, chart: Callable[[Iterator[Table]], str], wanted: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", type=Path, help=f"any text that holds a {wanted}")
    path = parser.parse_args().file
    try:
        print(chart(tables(path.read_text())))
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except (ValueError, IndexError, StopIteration):
        sys.exit(f"error: {path} has no whole {wanted}")
