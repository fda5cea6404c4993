"""`jaxcp train`: from a folder of captioned clips to a run that `--model` takes."""
