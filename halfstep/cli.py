"""The command line: picks the command, and turns errors into messages and exit statuses."""

import signal
import sys
from collections.abc import Callable, Sequence

from halfstep import __version__
from halfstep.config.arguments import parse_arguments
from halfstep.config.help import describe_command
from halfstep.config.predict import PredictConfig, read_predict_config
from halfstep.config.request import read_request
from halfstep.config.schema import TrainConfig
from halfstep.config.section import Section
from halfstep.errors import InputError, RunError, did_you_mean
from halfstep.terminal import console, messages_on_console, show_error

_USAGE = """\
Usage: halfstep COMMAND [key=value ...]

  train     Train a model, or resume a run
  predict   Run a trained model on images

`halfstep COMMAND --help` lists a command's keys."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        with messages_on_console():
            return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except (InputError, RunError) as error:
        show_error(str(error))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(arguments: Sequence[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        console.print(f"halfstep {__version__}" if name == "--version" else _USAGE)
        return 0
    if name not in _COMMANDS:
        raise InputError(f"'{name}' is not a command.{did_you_mean(name, _COMMANDS)}\n\n{_USAGE}")
    command, schema = _COMMANDS[name]
    if {"-h", "--help"} & set(rest):
        console.print(describe_command(name, schema))
        return 0
    return command(parse_arguments(rest))


# Each command checks its arguments before importing torch, so that a typo is answered at once.


def _train(typed: dict[str, str]) -> int:
    request = read_request(typed)
    from halfstep.commands.train import train

    return train(request)


def _predict(typed: dict[str, str]) -> int:
    config = read_predict_config(typed)
    from halfstep.commands.predict import predict

    return predict(config)


_COMMANDS: dict[str, tuple[Callable[[dict[str, str]], int], type[Section]]] = {
    "train": (_train, TrainConfig),
    "predict": (_predict, PredictConfig),
}
