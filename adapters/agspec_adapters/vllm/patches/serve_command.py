"""Lets `agspec serve` change the arguments after vLLM has parsed them, whether they came from flags or from a file.

Replaces:
    vllm.entrypoints.cli.serve:ServeSubcommand.validate
    vllm.entrypoints.cli.serve:ServeSubcommand.subparser_init
Test: tests/e2e/test_serve_options.py::test_a_conflict_is_refused_however_it_is_spelt
Needless with: a plugin hook that runs between the parsing of `vllm serve` and its validation.
"""

import argparse
from collections.abc import Callable
from typing import Any

Edit = Callable[[argparse.Namespace], None]


def around_validation(before: Edit, after: Edit) -> None:
    """Has `vllm serve` pass its parsed arguments to `before`, validate them, and then pass them to `after`."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    validate = ServeSubcommand.validate
    add_parser = ServeSubcommand.subparser_init

    def add_parser_with_a_choice(command: Any, subparsers: Any) -> Any:
        """A default of None lets the plugin tell `--no-use-replayssm` from no flag."""
        parser = add_parser(command, subparsers)
        parser.set_defaults(use_replayssm=None)
        return parser

    def edit_and_validate(command: Any, parsed: argparse.Namespace) -> None:
        before(parsed)
        validate(command, parsed)
        after(parsed)

    ServeSubcommand.subparser_init = add_parser_with_a_choice
    ServeSubcommand.validate = edit_and_validate
