from tests.doubles.fixtures import build_on, root  # noqa: F401
