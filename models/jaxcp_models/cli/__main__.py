"""`python -m jaxcp_models.cli`."""

from jaxcp_models.cli import main

main()
