import pytest

from jaxrl.telemetry.redaction import describe_error, redact_command


@pytest.mark.parametrize(
    "arguments",
    [
        ["logging.options.Mine.api_key=hunter2 hunter2"],
        ["logging.options={Mine: {token: hunter2}}"],
        ["logging.mlflow.tracking_uri=https://me:hunter2@example.invalid"],
        ["--api-key", "hunter2"],
        ["--password=hunter2"],
    ],
)
def test_a_stored_command_has_no_secret_and_keeps_the_rest(arguments):
    command = redact_command(["train", *arguments, "seed=3"])
    assert "hunter2" not in command
    assert command.startswith("train ")
    assert command.endswith(" seed=3")


def test_the_working_folder_is_no_password(monkeypatch):
    monkeypatch.setenv("PWD", "/home/project")
    monkeypatch.setenv("OLDPWD", "/home/project")
    assert describe_error(OSError("/home/project/a")) == "OSError: /home/project/a"
