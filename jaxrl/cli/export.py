"""`jaxrl export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jaxrl.cli.evaluate import add_policy_arguments, open_run
from jaxrl.support.components import import_extra


def add_arguments(parser: ArgumentParser) -> None:
    add_policy_arguments(parser, "env.id=my_module:MyEnv")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write"
    )


def run(arguments: Namespace) -> None:
    from jaxrl.runs.outputs import check_output

    check_output(arguments.output)
    import_extra("onnx", "onnx")
    stored, overrides = open_run(arguments)
    trained = stored._handed_over(arguments.checkpoint, overrides)

    from jaxrl.policy.export import export_onnx

    identity = {"run": stored.path.absolute().name, "run_id": stored.summary["id"]}
    inputs, outputs = export_onnx(trained, arguments.output, identity)
    print(f"Wrote {arguments.output}: takes {', '.join(inputs)}; gives {', '.join(outputs)}.")
    if trained.selection == "sampled":
        print("It samples its actions. For the likeliest ones, add evaluation.greedy=true.")
