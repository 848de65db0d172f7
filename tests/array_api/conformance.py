"""Runs a checkout of data-apis/array-api-tests on each device, and writes the docs' table."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import envoi

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "array-api.md"
COLUMNS = ("passed", "xfailed", "skipped", "failed")


def expected_failures(device):
    names = [] if device == "cpu" else [device]
    if device != "mlx" and "mlx" in envoi.devices():
        names.append("beside_mlx")
    return "".join((HERE / f"expected_failures_{name}.txt").read_text() for name in names)


def run_suite(suite, device, examples, extra):
    environment = os.environ | {"ARRAY_API_TESTS_MODULE": "envoi.array_api", "ENVOI_DEVICE": device}
    if device == "mlx":
        environment["ARRAY_API_TESTS_SKIP_DTYPES"] = "float64,complex128"
    with tempfile.TemporaryDirectory() as folder:
        report, xfails = Path(folder, "report.json"), Path(folder, "xfails.txt")
        xfails.write_text(expected_failures(device))
        command = [sys.executable, "-m", "pytest", "array_api_tests", "-q", "--tb=short"]
        command += ["--disable-deadline", f"--max-examples={examples}", "--disable-warnings"]
        command += ["--json-report", f"--json-report-file={report}"]
        command += [f"--xfails-file={xfails}", *extra]
        subprocess.run(command, cwd=suite, env=environment, check=False)
        summary = json.loads(report.read_text())["summary"]
    # Hypothesis does not always draw the example that a test is expected to fail on.
    summary["passed"] = summary.get("passed", 0) + summary.get("xpassed", 0)
    summary["failed"] = summary.get("failed", 0) + summary.get("error", 0)
    return {column: summary.get(column, 0) for column in COLUMNS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="the checkout, with its array-api submodule")
    parser.add_argument("--devices", nargs="+", default=envoi.devices())
    parser.add_argument("--examples", type=int, default=100, help="the suite's default is 100")
    options, extra = parser.parse_known_args()
    if not (options.suite / "array-api" / "src").is_dir():
        parser.error(f"{options.suite} is not array-api-tests with its submodule checked out")

    failed = 0
    for device in options.devices:
        counts = run_suite(options.suite, device, options.examples, extra)
        failed += counts["failed"]
        row = (
            "| " + " | ".join(map(str, [f"`{device}`", options.examples, *counts.values()])) + " |"
        )
        print(row)
        if "-k" not in extra:
            PAGE.write_text(re.sub(rf"(?m)^\| `{device}` \| \d+ \|.*$", row, PAGE.read_text()))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
