"""`jaxrl presets`: list the bundled configs, or print one."""

import argparse

from jaxrl.config.presets import preset_names, preset_path, preset_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="print this preset, to start a file of your own")


def run(arguments: argparse.Namespace) -> None:
    if arguments.name is not None:
        print(preset_path(arguments.name).read_text(encoding="utf-8"), end="")
        return
    from jaxrl.config.loading import load_config

    rows = [("Preset", "Environment", "Algorithm", "Steps", "")]
    for name in preset_names():
        config = load_config(name)
        steps = f"{config.total_steps:,}"
        rows.append((name, config.env.id, config.algorithm.name, steps, preset_summary(name)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<<><", widths, strict=True)
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip())
