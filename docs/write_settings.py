"""Generate docs/settings.md from the configs in conf/ and their comments. Run with `make docs`."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import yaml

DOCS_DIRECTORY = Path(__file__).resolve().parent
CONFIG_DIRECTORY = DOCS_DIRECTORY.parent / "conf"
COMMAND_CONFIGS = {
    "`train.py` and `detect.py`": ["common", "trainer/default"],
    "`train.py`": ["train"],
    "`detect.py`": ["detect"],
    "`evaluate.py`": ["evaluate"],
    "`anomaly-review`": ["review"],
    "`anomaly-export`": ["export"],
}
CONFIG_GROUPS = "data", "model", "detector", "logger", "callbacks", "hydra/launcher", "experiment"
# Keys that compose the configs and are not user settings. architecture.md documents ours.
INTERNAL_KEYS = {"defaults", "hydra", "name", "_target_", "_partial_", "default_hp_metric"}
INTERNAL_KEYS |= {"default_model", "own_files", "scan_keys", "default_detector", "prefers"}
INTERNAL_KEYS |= {"training", "mixed_precision", "unread_data_keys", "alternatives"}
INTERNAL_KEYS |= {"example_files"}

INTRODUCTION = """# Settings

Override a setting with `name=value`, as in `python detect.py top=50`. Quote any override that
contains `*`, brackets or spaces. For a `null` default, the description gives the behaviour.

`make docs` generates this page from the comments in `conf/`.
"""


class Setting(NamedTuple):
    """A setting's default value as written in YAML, and its inline comment."""

    default: str
    description: str


def parse_settings(config_path: Path) -> dict[str, Setting]:
    """Return the settings defined in `config_path` by dotted key, without inherited ones."""
    text = config_path.read_text()
    lines = text.splitlines()

    def walk_mapping(node: yaml.Node, prefix: str) -> Iterator[tuple[str, Setting]]:
        for key, value in node.value:
            # A nested `_target_`, such as `optimizer._target_`, is a user setting.
            if key.value in INTERNAL_KEYS and not (prefix and key.value == "_target_"):
                continue
            if isinstance(value, yaml.MappingNode) and not value.flow_style:
                yield from walk_mapping(value, f"{prefix}{key.value}.")
                continue
            default = " ".join(text[value.start_mark.index : value.end_mark.index].split())
            comment = re.search(r"\s# (.*)", lines[key.start_mark.line])
            yield prefix + key.value, Setting(default, comment[1] if comment else "")

    return dict(walk_mapping(yaml.compose(text), ""))


def find_parent_configs(config_path: Path) -> list[Path]:
    """Return the configs of the same group that `config_path` names in its defaults list."""
    defaults = yaml.safe_load(config_path.read_text()).get("defaults", [])
    paths = [config_path.with_name(f"{name}.yaml") for name in defaults if isinstance(name, str)]
    return [path for path in paths if path.is_file()]


def resolve_settings(config_path: Path) -> dict[str, Setting]:
    """Return all settings of `config_path`. One without a comment inherits its parent's."""
    settings: dict[str, Setting] = {}
    for parent_path in find_parent_configs(config_path):
        settings |= resolve_settings(parent_path)
    for key, (default, description) in parse_settings(config_path).items():
        inherited_description = settings[key].description if key in settings else ""
        settings[key] = Setting(default, description or inherited_description)
    return settings


def read_header_comment(config_path: Path) -> str:
    """Return the leading comment of `config_path`, without Hydra's `@package` directive."""
    lines = takewhile(lambda line: line.startswith("#"), config_path.read_text().splitlines())
    return " ".join(line[2:] for line in lines if "@package" not in line)


def render_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table. Raise ValueError if a row's last cell (description) is empty."""
    for row in rows:
        if not row[-1]:
            raise ValueError(f"{row[0]} has no description. Add a comment to it in conf/.")
    lines = [header, ["---"] * len(header), *rows]
    escaped_lines = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped_lines)


def render_command_section(title: str, config_names: list[str]) -> str:
    """Return a section that lists the settings of the configs in `config_names`."""
    rows = []
    for name in config_names:
        prefix = f"{Path(name).parent}." if "/" in name else ""
        for key, setting in parse_settings(CONFIG_DIRECTORY / f"{name}.yaml").items():
            rows.append([f"`{prefix}{key}`", f"`{setting.default}`", setting.description])
    return f"## {title}\n\n" + render_table(["Setting", "Default", "Description"], rows)


def render_group_section(group: str) -> str:
    """Return a section that lists the options of `group`, with one row per distinct setting."""
    config_paths = [
        path
        for path in sorted((CONFIG_DIRECTORY / group).glob("*.yaml"))
        if path.stem != "auto" and "# Shared by" not in path.read_text()
    ]
    option_rows = [[f"`{path.stem}`", read_header_comment(path)] for path in config_paths]
    tables = [render_table([f"`{group}=`", "Description"], option_rows)]

    options_by_setting: dict[tuple[str, Setting], list[str]] = {}
    for path in config_paths:
        if "@package" not in path.read_text():
            for item in resolve_settings(path).items():
                options_by_setting.setdefault(item, []).append(path.stem)
    prefix = group.replace("/", ".")
    setting_rows = [
        [f"`{prefix}.{key}`", ", ".join(options), f"`{setting.default}`", setting.description]
        for (key, setting), options in options_by_setting.items()
    ]
    if setting_rows:
        header = ["Setting", "Applies to", "Default", "Description"]
        tables.append(render_table(header, setting_rows))
    return f"## `{group}`\n\n" + "\n".join(tables)


def render_page() -> str:
    """Return the content of settings.md."""
    command_sections = [render_command_section(*item) for item in COMMAND_CONFIGS.items()]
    return "\n".join([INTRODUCTION, *command_sections, *map(render_group_section, CONFIG_GROUPS)])


if __name__ == "__main__":
    (DOCS_DIRECTORY / "settings.md").write_text(render_page())
