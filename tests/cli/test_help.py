import argparse

from opdeck.cli import make_parser


def arguments_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action._choices_actions:
                yield f"{parser.prog} {command.dest}", command.help
            for child in action.choices.values():
                yield from arguments_of(child)
        else:
            yield f"{parser.prog} {action.dest}", action.help


def test_every_command_and_option_says_what_it_is_for():
    texts = dict(arguments_of(make_parser()))
    assert "opdeck bench embedding zipf" in texts
    assert [name for name, text in texts.items() if not text or text.startswith("default")] == []
