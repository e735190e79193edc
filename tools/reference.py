"""Writes docs/reference.md from the docstrings, as plain Markdown that needs no site to be read."""

from pathlib import Path

import griffe

from evenfeed.vision import arguments

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/reference.md"

INTRODUCTION = """\
<!-- `make docs` writes this page from the docstrings. Edit those, or tools/reference.py. -->

# Reference

The names on this page are public. Import them from the modules that are shown, because everything
else may change in any release. [Concepts](concepts.md) explains the terms."""

# Each name is listed with the members that users call. Sources have others that serve the loader.
SECTIONS = {
    "Loaders": {
        "Loader": "*",
        "torch.DataLoader": "",
        "jax.DataLoader": "",
        "Step": "*",
        "Context": "rng",
        "Stats": "wait_share advice",
    },
    "Sources": {
        "Parquet": "files locate column with_arrays",
        "JsonLines": "files locate column",
        "Tar": "files locate column",
        "Mds": "files locate column",
        "Tokens": "files locate",
        "Megatron": "files locate column",
        "Files": "files locate column",
        "Format": "index decode",
        "Chunked": "",
        "Stream": "unsplit",
        "Partitioned": "groups",
        "Presplit": "",
        "Ranges": "",
        "Weighted": "",
        "Mix": "source_of locate epochs",
        "Scan": "",
        "Packed": "documents_in",
        "SharedList": "",
    },
    "Batchings": {"TokenBudget": "", "Schedule": "", "Buckets": "", "Pad": "", "Flatten": ""},
    "Frameworks": {
        "accelerate.prepare": "",
        "transformers.Trainer": "",
        "transformers.TrainerMixin": "",
        "lightning.LoaderCheckpoint": "",
    },
    "Images": {
        "vision.image_loader": "",
        "vision.naflex_loader": "",
        "vision.ResizedCrop": "",
        "vision.CropFlipNormalize": "",
        "vision.ImageFolder": "",
        "vision.create_loader": "",
        "vision.create_naflex_loader": "",
    },
    "Robots": {
        "lerobot.episodes": "",
        "lerobot.Episodes": "stats episodes absolute_to_relative_idx files_for episodes_for",
        "lerobot.training.make_train_eval_datasets": "",
        "lerobot.training.make_dataloaders": "",
    },
    "The audit": {"audit": ""},
    "Errors": {
        "EvenfeedError": "",
        "ConfigError": "",
        "FileError": "",
        "StateError": "",
        "SampleError": "",
        "WorkerError": "",
        "EvenfeedWarning": "",
    },
}
# Users get instances of these, but never build one.
NOT_CALLED = {"Step", "Context", "Stats", "Format", "lerobot.Episodes", *SECTIONS["Errors"]}
SPECIAL_MEMBERS = {"__iter__": "iter(loader)", "__len__": "len(loader)"}
# A default that is a name in the source would tell a reader nothing.
DEFAULTS = {
    "_UNSET": "1",
    "arguments.MEAN": str(arguments.MEAN),
    "arguments.STD": str(arguments.STD),
}


def signature(name: str, parameters: griffe.Parameters) -> str:
    kinds = griffe.ParameterKind
    parts: list[str] = []
    for parameter in parameters:
        if parameter.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if parameter.kind is kinds.var_positional:
            parts.append(f"*{parameter.name}")
        elif parameter.kind is kinds.var_keyword:
            parts.append(f"**{parameter.name}")
        elif parameter.default is not None:
            default = str(parameter.default)
            parts.append(f"{parameter.name}={DEFAULTS.get(default, default)}")
        elif parameter.name != "self":
            parts.append(parameter.name)
    return f"{name}({', '.join(parts)})"


def table(heading: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| `{name}` | {' '.join(text.split())} |" for name, text in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


def member_rows(owner: griffe.Class, names: str) -> list[tuple[str, str]]:
    chosen = names.split()
    if names == "*":
        chosen = [name for name in owner.members if name[0] != "_" or name in SPECIAL_MEMBERS]
    rows = []
    for name in chosen:
        member = owner.all_members[name]
        if member.docstring is None:
            raise ValueError(f"{member.path} needs a docstring.")
        usage = signature(name, member.parameters) if member.is_function else name
        rows.append((SPECIAL_MEMBERS.get(name, usage), member.docstring.value))
    return rows


def describe(name: str, target: griffe.Class | griffe.Function, members: str) -> list[str]:
    parts = [f"### `evenfeed.{name}`"]
    if name not in NOT_CALLED:
        parts.append(f"`{signature(target.name, target.parameters)}`")

    rows = []
    for section in target.docstring.parse("google", returns_multiple_items=False, warnings=False):
        match section.kind.value:
            case "text":
                parts.append(section.value)
            case "parameters":
                arguments = [(item.name, item.description) for item in section.value]
                parts.append(table("Argument", arguments))
            case "attributes":
                rows += [(item.name, item.description) for item in section.value]
            case "returns":
                parts.append(f"**Returns:** {section.value[0].description}")
            case "examples":
                parts += [f"```pycon\n{text}\n```" for _, text in section.value]
            case other:
                raise ValueError(f"The docstring of {name} has a section of kind {other!r}.")

    if name in SECTIONS["Errors"]:
        bases = " and ".join(f"`{base}`" for base in target.bases)
        parts.append(f"It derives from {bases}.")
    rows += member_rows(target, members)
    if rows:
        parts.append(table("Member", rows))
    return parts


def render() -> str:
    package = griffe.load("evenfeed", search_paths=[ROOT / "src"])
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name, members in names.items():
            parts += describe(name, package[name], members)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
