"""Download the initial weights that studies need, so that they can run on machines without a network."""

import argparse

from mdfe.cli import command_line


def fetch_weights(arguments: argparse.Namespace) -> command_line.CommandResult:
    from mdfe.errors import prefix_errors
    from mdfe.io.recipe_file import parse_settings
    from mdfe.models.weights import resolve_weights_path
    from search.space.boundary_configs import list_boundary_rows
    from search.space.builtin_spaces import find_spaces
    from search.space.designs import expand_design
    from search.space.schema import load_space

    settings, entries = parse_settings(arguments.set), dict[tuple[object, ...], dict[str, str]]()
    for path in [path for argument in arguments.space for path in find_spaces(argument)]:
        space = load_space(path, settings, None)
        # Expand with demo=False, because the demo's recipes need no pretrained weights.
        for row in [*expand_design(space, False), *list_boundary_rows(space, False)]:
            recipe = row.recipe
            if recipe.needs_weights_file and (source := (recipe.pretrained, recipe.backbone)) not in entries:
                with prefix_errors(f"{path}: "):
                    entries[source] = {
                        "backbone": recipe.backbone,
                        "path": str(weights_path := resolve_weights_path(recipe)),
                    }
                print(f"{recipe.backbone}: {weights_path}")
    if not entries:
        print("No row starts from pretrained weights, so there is nothing to fetch.")
    return {"weights": list(entries.values())}, True


def create_parser() -> argparse.ArgumentParser:
    parser = command_line.create_parser("search.fetch", __doc__)
    parser.add_argument("space", nargs="+", metavar="SPACE", help="a space file, or a shipped space's name")
    command_line.add_set_option(parser)
    return parser


if __name__ == "__main__":
    command_line.run_command(create_parser(), fetch_weights)
