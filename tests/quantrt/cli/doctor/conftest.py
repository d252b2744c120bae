from tests.doubles.fixtures import root  # noqa: F401
