"""Run by the release's code: write runs, exports and `release.json` into the working folder."""

import inspect
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import halfstep
from tests.release import scenarios, user_code
from tests.release.scenarios import SHORT, STOP_STEP, command, parameters_of


def run_job_here(arguments, _environment):
    """Stand in for a sweep's child process, which would spend seconds importing torch."""
    command(*arguments)
    return mock.Mock(returncode=0, stdin=None)


def write_runs():
    """Leave each run in stopped/, and the release's own finish of it in finished/."""
    stop = f"stop_after={STOP_STEP}"
    for name, keys in scenarios.RUNS.items():
        command("train", *keys, *SHORT, stop, f"run_dir=stopped/{name}")
        scenarios.finish(name, shutil.copytree(f"stopped/{name}", f"finished/{name}"))

    user_code.fit(*SHORT, "precision=fp16", stop, "run_dir=stopped/fit")
    user_code.fit(f"resume={shutil.copytree('stopped/fit', 'finished/fit')}")

    # In stopped/, the sweep's first job is finished and its second is not.
    with mock.patch("halfstep.commands.sweep.start_child", run_job_here):
        command(*scenarios.SWEEP, stop, "run_dir=stopped/sweep")
    scenarios.finish("sweep", next(Path("stopped/sweep").glob("seed-0*")))
    shutil.copytree("stopped/sweep", "finished/sweep")
    scenarios.finish("sweep", next(Path("finished/sweep").glob("seed-1*")))


def write_exports():
    for name in (*scenarios.EXPORTED_RUNS, "moco"):
        out = f"inputs/{name}.safetensors"
        command("export", f"weights=stopped/{name}", "format=safetensors", f"out={out}")


def help_section(text, heading):
    """Return the first word of each indented line under a heading, with the line's other words."""
    section = text.partition(heading)[2].partition("\n\n")[0]
    return {key: rest.split(", ") for key, rest in re.findall(r"^  (\S+) +(.*)", section, re.M)}


def describe_class(cls):
    own_bases = [base for base in cls.__mro__ if base.__module__.startswith("halfstep")]
    members = {name for base in own_bases for name in vars(base) if not name.startswith("_")}
    return {
        "members": sorted(members),
        "bases": [base.__name__ for base in cls.__mro__[1:] if base.__name__ in BASES],
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
    }


def describe_signatures(classes):
    signatures = {}
    for name in halfstep.__all__:
        exported = getattr(halfstep, name)
        # Only `load` makes a Predictor, and an exception's constructor has no signature.
        if name not in ("Predictor", "InputError", "RunError"):
            signatures[name] = parameters_of(exported)
        for member in classes[name]["members"] if name in classes else ():
            if inspect.isroutine(method := getattr(exported, member)):
                signatures[f"{name}.{member}"] = parameters_of(method)
    return signatures


BASES = {"Exception", "Module", "tuple", *halfstep.__all__}

if __name__ == "__main__":
    assert halfstep.__version__ == "0.1.0", f"{halfstep.__file__} is not the release"
    write_runs()
    write_exports()
    commands = re.findall(r"^  (\w+)", command("--help"), re.M)
    exported = {name: getattr(halfstep, name) for name in halfstep.__all__}
    classes = {name: describe_class(cls) for name, cls in exported.items() if inspect.isclass(cls)}
    record = {
        "scores": {
            name: scenarios.score(name, f"stopped/{name}") for name in scenarios.SCORED_RUNS
        },
        "export_scores": {
            name: scenarios.score(name, f"inputs/{name}.safetensors")
            for name in scenarios.EXPORTED_RUNS
        },
        "configs": {" ".join(keys): scenarios.resolved_config(keys) for keys in scenarios.RECIPES},
        "keys": {name: list(help_section(command(name, "--help"), "Keys:")) for name in commands},
        "groups": help_section(command("train", "--help"), "Groups"),
        "names": halfstep.__all__,
        "classes": classes,
        "signatures": describe_signatures(classes),
    }
    Path("release.json").write_text(json.dumps(record))
