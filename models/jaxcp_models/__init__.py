"""The model zoo and the `jaxcp` command."""
