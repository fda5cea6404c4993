"""Text and image encoders. They run once per clip, so they are read and run a layer at a time."""
