"""The README's table of speeds, taken from the tables of the benchmarks' page."""

import re

from benchmarks.chart import races

# These are the titles of races, with their names in the README.
RACES = {
    "{512 int32, label}, batch 64": "Small dicts, batch 64",
    "602 kB, batch 64": "602 kB samples, batch 64",
    "602 kB, batch 16": "602 kB samples, batch 16",
    "PIL and torchvision, batch 16": "Your own PIL pipeline",
    "CIFAR, to 8 JAX devices": "CIFAR augmentation, to JAX",
    "ImageNet crops, 500 px, 106 kB": "ImageNet crops from JPEG",
    "NaFlex, 500 px, 106 kB": "NaFlex from JPEG",
}
FILES = {
    "Parquet": "Parquet files",
    "JSON Lines": "JSON Lines files",
    "tar": "Tar files",
    "Tokens": "Token files",
}


def headlines(page: str) -> str:
    lines = ["| Work | Fastest peer | evenfeed's speed over it |", "|---|---|---|"]
    fastest = {race.work: race for race in races(page)}
    for work, name in RACES.items():
        lines.append(f"| {name} | {fastest[work].peer} | {fastest[work].ratio:.1f}x |")
    for files, name in FILES.items():
        # There is a row for each number of workers, and each loader counts at its best.
        row = rf"^\| {files} \| \d+ \| ([\d,]+) \| (\w+) .*? \| ([\d,]+) \|"
        ours, peers, theirs = zip(*re.findall(row, page, re.MULTILINE), strict=True)
        lines.append(f"| {name} | {peers[0]} | {_best(ours) / _best(theirs):.1f}x |")
    return "\n".join(lines)


def _best(rates: tuple[str, ...]) -> int:
    return max(int(rate.replace(",", "")) for rate in rates)
