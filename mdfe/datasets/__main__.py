"""Show a dataset's layout, counts and problems."""

import argparse

from mdfe.cli import command_line


def describe_dataset(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.cli.console import print_message, track_progress
    from mdfe.cli.formatting import format_count
    from mdfe.datasets.loading import read_dataset
    from mdfe.datasets.summary import summarize_and_validate_dataset
    from mdfe.errors import InputError

    summary = summarize_and_validate_dataset(read_dataset(arguments.path.resolve()), track_progress)
    print_message(f"{summary['name']}: {summary['layout']} layout in {summary['root']}")
    for split in ("train", "query", "gallery"):
        counts = summary[split]
        cameras = f", {format_count(counts['cameras'], 'camera')}" if counts["cameras"] else ""
        print_message(f"  {split:8}{counts['images']:>8,} images of {counts['identities']:,} identities{cameras}")
    cameras = f"Cameras come from {summary['cameras_from']}." if summary["cameras_from"] else "There are no cameras."
    print_message(f"Identities come from {summary['identities_from']}. {cameras}")
    if summary["unused"]:
        print_message("\n  ".join(["Not used:", *summary["unused"]]))
    for note in summary["notes"]:
        print_message(note)
    if summary["problems"]:
        raise InputError("this dataset cannot be used as it is:\n  " + "\n  ".join(summary["problems"]))
    print_message(
        "\n  ".join(["The use of this dataset is limited:", *summary["limits"]])
        if summary["limits"]
        else "No problem found."
    )
    return summary, True


if __name__ == "__main__":
    parser = command_line.create_parser("mdfe.datasets", __doc__)
    parser.add_argument("path", type=command_line.parse_path, metavar="PATH", help="a dataset's directory or manifest")
    command_line.run_command(parser, describe_dataset)
