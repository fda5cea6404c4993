"""One module for each case. Those whose names start with an underscore are shared."""
