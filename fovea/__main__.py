"""Hands the command line to a verb. Each verb's module has `cli(argv)`, and is imported only when it is asked for."""

import importlib
import signal
import sys

VERBS = {
    "evaluate": ("fovea.evaluate", "Score a run or a lone policy.pt2"),
    "show": ("fovea.show.command", "Film a policy in its modes, with its mask and its saliency"),
    "export": ("fovea.export", "Write a policy as ONNX"),
    "record": ("fovea.record", "Record an expert from three cameras, as a LeRobot set"),
    "sweep": ("fovea.sweep.command", "Run scripts × tasks × seeds × flag values, here or on Slurm"),
    "report": ("fovea.report.command", "Turn runs into tables and learning curves"),
    "archive": ("fovea.archive", "Copy what a report needs of a run, with a small copy of its curves"),
    "migrate": ("fovea.migrate.command", "Bring half-done runs of an earlier format to the present one"),
    "check": ("fovea.check.command", "Say what this machine renders with and which data it has, and try its GPU"),
    "speed": ("fovea.speed.command", "Time updates, environment steps and evaluation"),
}


def usage() -> str:
    verbs = "\n".join(f"  {verb:10}{summary}" for verb, (_, summary) in VERBS.items())
    return f"usage: fovea VERB ...\n\n{verbs}\n\n`fovea VERB --help` lists a verb's flags."


def run(module: str, argv: list[str]) -> None:
    """Runs a module's `cli` and exits. A mistake that the user can mend gets one line, and no traceback."""
    try:  # not at the top, so that `fovea --help` answers at once
        from envs import UserError
    except ImportError as error:
        sys.exit(f"error: {error}. Install fovea and its dependencies, or rename your own `envs`.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(importlib.import_module(module).cli(argv))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    verb, *argv = sys.argv[1:] or ["--help"]
    if verb in ("-h", "--help"):
        print(usage())
    elif verb in VERBS:
        run(VERBS[verb][0], argv)
    else:
        sys.exit(f"error: fovea has no verb {verb!r}. Choose from: {', '.join(VERBS)}.")


if __name__ == "__main__":
    main()
