"""Write the figures that compare.py kept into README.md and docs/performance.md, and draw docs/images/speed.png.

A block replaces what stands between the lines `<!-- benchmark NAME -->` and `<!-- end benchmark -->`.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import results
from matplotlib.figure import Figure
from results import ROOT, SUITES, Rows

DOCUMENTS = [ROOT / "README.md", ROOT / "docs/performance.md"]
MARKED = re.compile(r"(<!-- benchmark (\S+) -->\n).*?(<!-- end benchmark -->)", re.DOTALL)
ENGINE_TITLES = {
    "opencv": "OpenCV",
    "onnxruntime": "onnxruntime",
    "openvino": "OpenVINO",
    "ncnn": "ncnn",
    "mnn": "MNN",
    "torch": "torch",
    "ours": "Ours",
    "openvino16": "OpenVINO's default",
    "ours16": "Ours, 16 bits",
}
FOOTPRINT_CORNERS = {"memory": "Peak MiB", "start": "Seconds to the first result", "sizes": "Network"}
MEAN = "**Geometric mean**"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join(lines)


def figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def ratios(rows: Rows, ours: str) -> dict[str, float]:
    """The fastest peer's time over ours, where we ran. Only our 16 bits also meet OpenVINO's default."""
    others = {"ours", "ours16"} if ours == "ours16" else {"ours", "ours16", "openvino16"}
    return {
        name: min(entry["ms"] for engine, entry in row.items() if entry and engine not in others) / row[ours]["ms"]
        for name, row in rows.items()
        if row.get(ours)
    }


def mean(rows: Rows, ours: str) -> str:
    ran = ratios(rows, ours)
    if not ran:
        return "fails"
    failures = f", and {len(rows) - len(ran)} failed" if len(ran) < len(rows) else ""
    return f"**{statistics.geometric_mean(ran.values()):.2f}x**{failures}"


def race_table(rows: Rows, columns: Sequence[str], with_errors: Sequence[str]) -> str:
    """The last column is ours."""

    def cell(engine: str, entry: dict[str, float] | None) -> str:
        if entry is None:
            return "fails"
        return figure(entry["ms"]) + (f" ({entry['error']:.2%})" if engine in with_errors else "")

    ran = ratios(rows, columns[-1])
    lines = [
        [name, *(cell(engine, row[engine]) for engine in columns), f"{ran[name]:.2f}x" if name in ran else ""]
        for name, row in rows.items()
    ]
    lines.append([MEAN, *[""] * len(columns), mean(rows, columns[-1])])
    return table(["ms", *(ENGINE_TITLES[engine] for engine in columns), "Ratio"], lines)


def engines_of(rows: Rows) -> list[str]:
    return list(next(iter(rows.values())))


def headline(parts: dict[str, Rows]) -> str:
    lines = []
    for suite, title in SUITES.items():
        rows = parts[suite]
        cells = [f"{title} ({len(rows)})"]
        for ours in "ours", "ours16":
            if ours not in engines_of(rows):
                cells += ["", ""]
                continue
            ran = ratios(rows, ours).values()
            losses = sum(ratio < 1 for ratio in ran)
            cells += [mean(rows, ours), f"{losses}, down to {min(ran):.2f}x" if losses else "None"]
        lines.append(cells)
    return table(["", "In the file's precision", "Losses", "16 bits, against the peers' defaults", "Losses"], lines)


def describe(machine: dict[str, Any]) -> str:
    core = ", ".join([machine["core"], *machine["features"]])
    peers = ", ".join(f"{name} {version}" for name, version in machine["peers"].items())
    return f"CPU: {machine['cpu']} ({core}). Threads: {machine['threads']}.\nPeers: {peers}."


def blocks_of(parts: dict[str, Rows]) -> dict[str, str]:
    blocks = {}
    if parts.keys() >= SUITES.keys():
        blocks["headline"] = headline(parts)
    for part, rows in parts.items():
        columns = engines_of(rows)
        if part in FOOTPRINT_CORNERS:
            lines = [[name, *map(figure, row.values())] for name, row in rows.items()]
            blocks[part] = table([FOOTPRINT_CORNERS[part], *columns], lines)
        elif "ours16" in columns:
            narrow = ["openvino16", "ours16"]
            blocks[part] = race_table(rows, [engine for engine in columns if engine not in narrow], [])
            blocks[f"{part}-16"] = race_table(rows, narrow, narrow)
        else:
            blocks[part] = race_table(rows, columns, ["openvino", "ours"])
    return blocks


def draw(parts: dict[str, Rows], caption: str, path: Path) -> None:
    picture = Figure((11, 10), dpi=100, layout="constrained")
    picture.suptitle("Times as fast as the fastest other engine")
    picture.supxlabel(caption, fontsize=8)
    for axes, (suite, title) in zip(picture.subplots(2, 2, height_ratios=[3, 2]).flat, SUITES.items()):
        rows = parts[suite]
        labels = {"ours": "int8"} if suite == "int8" else {"ours": "float32", "ours16": "16 bits"}
        thickness = 0.8 / len(labels)
        for index, (ours, label) in enumerate(labels.items()):
            ran = ratios(rows, ours)
            places = [list(rows).index(name) - 0.4 + (index + 0.5) * thickness for name in ran]
            legend = f"{label}: mean {mean(rows, ours).replace('*', '')}"
            bars = axes.barh(places, [ratio - 1 for ratio in ran.values()], thickness, left=1, label=legend)
            axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ran.values()], padding=2, fontsize=7)
        shown = [1, *ratios(rows, "ours").values(), *ratios(rows, "ours16").values()]
        axes.set(title=title, xscale="log")
        ticks = [0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 4, 8, 16]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks], fontsize=8)
        axes.set_xlim(min(shown) / 1.25, max(shown) * 1.25)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=2, frameon=False, fontsize=8)
    picture.savefig(path)


def fill(document: Path, blocks: dict[str, str]) -> None:
    text = document.read_text(encoding="utf-8")
    names = [name for _, name, _ in MARKED.findall(text)]
    if missing := [name for name in names if name not in blocks]:
        raise SystemExit(f"{document.name} needs figures that compare.py has not kept: {', '.join(missing)}")
    document.write_text(MARKED.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}", text), "utf-8")
    print(f"{document.name}: {', '.join(names) or 'no markers'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=results.FOLDER)
    parser.add_argument("--print", action="store_true", help="print the tables, and draw beside the figures")
    parser.add_argument("--quick", action="store_true", help="the same, for the figures of a quick run")
    options = parser.parse_args()
    home = results.home(options.folder, options.quick)
    kept = {path.stem: json.loads(path.read_text()) for path in sorted(home.glob("*.json"))}
    machines = {describe(record["machine"]) for record in kept.values()}
    if len(machines) != 1:
        raise SystemExit(f"{home} must hold the figures of one machine, thread count and set of peers: {machines}")
    parts = {part: record["rows"] for part, record in kept.items()}
    blocks = {"machine": machines.pop()} | blocks_of(parts)
    if options.print or options.quick:
        print(*(f"## {name}\n\n{block}\n" for name, block in blocks.items()), sep="\n")
        chart = home / "speed.png"
    else:
        for document in DOCUMENTS:
            fill(document, blocks)
        chart = ROOT / "docs/images/speed.png"
    if "headline" in blocks:
        draw(parts, blocks["machine"], chart)


if __name__ == "__main__":
    main()
