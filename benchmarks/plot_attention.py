"""Draws the ratios in a table that attention.py printed, as SVG on standard output."""

from collections.abc import Iterator

from charts import Table, draw, print_chart


def chart(tables: Iterator[Table]) -> str:
    header, *rows = next(table for table in tables if table[0][:3] == ["Case", "b", "s"])
    forward, backward = (index for index, title in enumerate(header) if title == "ratio")
    bars = []
    for row in rows:
        name, _, seq, _, dims, causal, *_ = row
        words = [name] * (name != "grid") + [f"d {dims.partition('/')[0]}", f"s {seq}"]
        words += ["causal"] * (causal == "yes")
        bars.append((", ".join(words), [float(row[forward]), float(row[backward])]))
    return draw(f"Speed over {header[forward - 1]}", ["forward", "backward"], bars)


if __name__ == "__main__":
    print_chart(__doc__, chart, "table of attention.py's")
