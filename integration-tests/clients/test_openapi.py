import os
import subprocess
import sys
from pathlib import Path


def test_no_request_gives_a_server_error_or_a_reply_outside_the_document():
    program = Path(sys.executable).with_name("schemathesis")
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    options = ["--checks", checks, "--max-examples", "15", "--seed", "1", "--phases", "examples,fuzzing"]
    # Random paths to load would be no test, and a disabled model would spare the other routes theirs.
    options += ["--exclude-path-regex", "/models/(load|disable)"]
    subprocess.run(
        [program, "run", os.environ["URL"] + "/openapi.json", *options, "--suppress-health-check", "all"],
        check=True,
    )
