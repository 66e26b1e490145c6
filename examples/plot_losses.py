"""Draw the files that train_gpt.py's --losses wrote as one SVG, and compare where the runs end.

A curve is named after its file. The lower panel shows how far each lies above the first.
"""

import argparse
import math
import statistics
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT = 720, 480, 60, 700
COLOURS = ["#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7"]
SMOOTHED_STEPS, REPORTED_STEPS = 10, 50

Curves = dict[str, list[float]]


def read_losses(path: Path) -> list[float]:
    try:
        losses = [float(line) for line in path.read_text().split()]
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {path}: {error}")
    if len(losses) < 2 or not all(0 < loss < math.inf for loss in losses):
        sys.exit(f"error: {path} must hold two or more positive numbers, one a line")
    return losses


def smoothed(values: list[float]) -> list[float]:
    ends = range(1, len(values) + 1)
    return [statistics.fmean(values[max(0, end - SMOOTHED_STEPS) : end]) for end in ends]


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    rough = (high - low or 1) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.3"/>'


@dataclass
class Axis:
    ticks: list[float]
    start: float
    end: float

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self.start + share * (self.end - self.start)


def panel(title: str, curves: Curves, top: int, bottom: int) -> list[str]:
    x = Axis(ticks(0, max(map(len, curves.values()))), LEFT, RIGHT)
    y = Axis(ticks(min(map(min, curves.values())), max(map(max, curves.values()))), bottom, top)
    parts = [text(LEFT, top - 10, title)]
    for tick in y.ticks:
        parts.append(line([(LEFT, y.at(tick)), (RIGHT, y.at(tick))], "#e4e4e4"))
        parts.append(text(LEFT - 8, y.at(tick) + 4, f"{tick:g}", "end"))
    parts += [text(x.at(tick), bottom + 18, f"{tick:g}", "middle") for tick in x.ticks]
    for values, colour in zip(curves.values(), COLOURS, strict=False):
        parts.append(line([(x.at(step), y.at(value)) for step, value in enumerate(values, 1)], colour))
    return parts


def draw(runs: Curves) -> str:
    curves = {name: smoothed(losses) for name, losses in runs.items()}
    first_name, first = next(iter(curves.items()))
    gaps = {
        name: [100 * (loss / base - 1) for loss, base in zip(curve, first, strict=True)]
        for name, curve in curves.items()
    }
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *panel(f"Training loss, mean of {SMOOTHED_STEPS} steps", curves, 30, 270),
        *panel(f"Above {first_name}, in %", gaps, 325, 435),
        text((LEFT + RIGHT) / 2, HEIGHT - 8, "Step", "middle"),
        *(text(RIGHT - 8, 48 + 17 * index, name, "end", COLOURS[index]) for index, name in enumerate(runs)),
        "</svg>\n",
    ]
    return "\n".join(parts)


def print_table(runs: Curves) -> None:
    first_name, first = next(iter(runs.items()))
    print(f"| Run | Mean loss of the last {len(first[-REPORTED_STEPS:])} steps | Above {first_name} |")
    print("|---|---|---|")
    for name, losses in runs.items():
        mean, base = (statistics.fmean(values[-REPORTED_STEPS:]) for values in (losses, first))
        print(f"| {name} | {mean:.4f} | {mean / base - 1:+.2%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--output", type=Path, required=True, metavar="SVG")
    arguments = parser.parse_args()
    runs = {path.stem: read_losses(path) for path in arguments.losses}
    if not len(runs) == len(arguments.losses) <= len(COLOURS):
        parser.error(f"give at most {len(COLOURS)} files, with different names")
    if len(lengths := set(map(len, runs.values()))) > 1:
        parser.error(f"the runs have {sorted(lengths)} steps; they must have the same number")
    try:
        arguments.output.write_text(draw(runs))
    except OSError as error:
        sys.exit(f"error: cannot write --output {arguments.output}: {error.strerror}")
    print_table(runs)


if __name__ == "__main__":
    main()
