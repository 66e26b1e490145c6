"""Draws the manual's whole steps beside their peers', as SVG on standard output."""

from collections import defaultdict
from collections.abc import Iterator

from charts import Table, draw, print_chart


def chart(tables: Iterator[Table]) -> str:
    peers = defaultdict(list)
    for header, *rows in (table for table in tables if table[0][-1] == "Speed over it"):
        for name, _, _, own_peak, _, peak, speed in (row for row in rows if row[-2]):
            ratio, comma, remark = speed.partition(",")
            bars = [float(ratio), float(peak) / float(own_peak)]
            peers[header[-3].removesuffix(": ms")].append((name.strip("`") + comma + remark, bars))
    if not peers:
        raise ValueError
    groups = sorted(peers.items(), reverse=True)
    chart_rows = [row for peer, steps in groups for row in [(f"Beside {peer}", []), *steps]]
    return draw("The peer's step over ours: further right is better", ["time", "memory"], chart_rows, step=2)


if __name__ == "__main__":
    print_chart(__doc__, chart, "table of whole steps")
