"""Will it fit? Formulas over a model's configs, which need no weights, network or accelerator."""
