"""`quantrt doctor`."""

from typing import Annotated

from typer import Exit, Option

from quantrt.cli.flags import JsonFlag
from quantrt.console import say, say_json
from quantrt.errors import MachineError


def doctor(
    run_self_test: Annotated[
        bool, Option("--self-test", help="Also build, check, tune and serve the two sample models.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine's GPU, driver and TensorRT, and suggest a fix for each fault."""
    from quantrt.cli.doctor.software import examine

    report = examine()
    if run_self_test:
        from quantrt.cli.doctor.self_test import self_test

        self_test(report)
    if as_json:
        say_json(report.model_dump())
    else:
        say(str(report))
        if run_self_test:
            say("\nPaste everything above into a bug report, or to tell us that this machine works.")
    if any(fault.blocking for fault in report.faults):
        raise Exit(MachineError.exit_status)
