from cli.conftest import cli  # noqa: F401  (a fixture)
