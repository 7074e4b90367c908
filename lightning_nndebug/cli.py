"""The ``nndebug`` command. A subcommand imports what it needs, so ``--help`` waits for no torch."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from lightning_nndebug.errors import InputError
from lightning_nndebug.output.text import printable

_ERROR = 2
_CLOSED_PIPE = 141  # What a shell reports for a program that SIGPIPE ended.


def _demo(args: argparse.Namespace) -> int:
    from lightning_nndebug.tools.demo import run_demo

    run_demo()
    return 0


def _diff(args: argparse.Namespace) -> int:
    from lightning_nndebug.tools.diff import diff

    result = diff(
        args.before,
        args.after,
        tolerance=args.tolerance,
        before_prefix=args.before_prefix,
        after_prefix=args.after_prefix,
    )
    print(result.to_json(args.depth) if args.json else result.to_text(args.depth))
    return 0 if (result.same if args.expect == "same" else result.updated) else 1


def _compare(args: argparse.Namespace) -> int:
    from lightning_nndebug.tools.compare import compare

    result = compare(args.run_a, args.run_b, tolerance=args.tolerance)
    print(result.to_json() if args.json else result.to_text())
    return 0 if result.same else 1


def _replay(args: argparse.Namespace) -> int:
    from lightning_nndebug.tools.replay import replay

    result = replay(args.capture, args.model, config=args.config)
    print(printable(str(result)))
    return 0 if result.repeated else 1


def _report(args: argparse.Namespace) -> int:
    from lightning_nndebug.tools.report import report

    text, failed = report(args.run, args.format, args.fail_on, args.all)
    print(text)
    return int(failed)


def _run(args: argparse.Namespace) -> NoReturn:
    from lightning_nndebug.entry_point import callbacks_from_environment, switch_on
    from lightning_nndebug.tools.run import run

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError("name a script to run; see 'nndebug run --help'")
    switch_on()
    # Past ``main``, which would touch the script's standard output and take its errors for ours.
    raise SystemExit(run(command, args.module, args.fail_on, callbacks_from_environment))


def _explain(args: argparse.Namespace) -> int:
    from lightning_nndebug.tools.explain import explain

    print(explain(args.rule))
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see '{self.prog} --help'")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nndebug", description="Find out what a training run really did.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(handler=run)
        return added

    command("demo", _demo, "Train a healthy model and six broken ones.")

    run = command("run", _run, "Run an unchanged script with the suite on in either Trainer.")
    run.usage = "%(prog)s [--fail-on {warning,error}] [-m] SCRIPT [ARGS ...]"
    run.epilog = "Exit status: the script's, or 1 if that is 0 and --fail-on applies."
    text = "exit with 1 on a finding this grave, or if nothing was checked"
    run.add_argument("--fail-on", choices=["warning", "error"], help=text)
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    text = "the script; all that follows it is its own"
    run.add_argument("command", metavar="SCRIPT [ARGS ...]", nargs=argparse.REMAINDER, help=text)

    diff = command("diff", _diff, "Compare the tensors of two checkpoints.")
    diff.epilog = "Exit status: 0 if the expectation holds, 1 if it does not, 2 on an error."
    diff.add_argument("before", metavar="BEFORE", help="safetensors or torch file, or a folder")
    diff.add_argument("after", metavar="AFTER", help="the same, of any kind")
    diff.add_argument("--json", action="store_true", help="print every tensor's result as JSON")
    text = "same (default): nothing differs; changed: a value moved and none became NaN or Inf"
    diff.add_argument("--expect", choices=["same", "changed"], default="same", help=text)
    text = "largest difference that is not a change (default: %(default)s)"
    diff.add_argument("--tolerance", type=float, default=1e-8, help=text)
    diff.add_argument("--depth", type=int, help="group the table by this many name components")
    for side in ("before", "after"):
        text = f"compare only the tensors of {side.upper()} under this module"
        diff.add_argument(f"--{side}-prefix", metavar="PREFIX", help=text)

    compare = command("compare", _compare, "Find where two runs parted.")
    compare.epilog = "Exit status: 0 if the runs agree, 1 if they part, 2 on an error."
    for name in ("run_a", "run_b"):
        compare.add_argument(name, metavar=name.upper(), help="a log folder or a record file")
    compare.add_argument("--json", action="store_true", help="print the result as JSON")
    text = "relative difference that still counts as equal (default: %(default)s)"
    compare.add_argument("--tolerance", type=float, default=1e-6, help=text)

    replay = command("replay", _replay, "Repeat a captured bad step.")
    replay.epilog = "Exit status: 0 if the failure repeats, 1 if it does not, 2 on an error."
    replay.add_argument("capture", metavar="CAPTURE", help="the folder that the finding names")
    source = replay.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="import path of the model's class or of a factory")
    source.add_argument("--config", help="a LightningCLI file that describes the model")

    report = command("report", _report, "Rebuild a run's report, or list a folder of runs.")
    report.epilog = "Exit status: 1 if --fail-on applies, 2 on an error, else 0."
    report.add_argument("run", metavar="RUN", help="a log folder, a record or a folder of runs")
    report.add_argument("--all", action="store_true", help="list every fit under the folder")
    report.set_defaults(format="html")
    formats = report.add_mutually_exclusive_group()
    for name, what in (("json", "JSON"), ("markdown", "short Markdown, for a bug report")):
        formats.add_argument(
            f"--{name}", dest="format", action="store_const", const=name, help=f"print it as {what}"
        )
    text = "exit with 1 on a finding this grave"
    report.add_argument("--fail-on", choices=["warning", "error"], help=text)

    explain = command("explain", _explain, "Say what a rule means and how to fix it.")
    explain.add_argument("rule", metavar="RULE", nargs="?", help="a rule id; leave out to list all")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    try:
        args = _parser().parse_args(argv)
        status = args.handler(args)
        sys.stdout.flush()
    except InputError as error:
        print("nndebug:", " ".join(printable(str(error)).splitlines()), file=sys.stderr)
        return _ERROR
    except BrokenPipeError:
        # Python flushes once more at exit, which would complain about the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except Exception:
        # Left alone, a crash exits with 1, which a script would take for a verdict.
        traceback.print_exc()
        return _ERROR
    return status
