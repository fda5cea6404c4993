"""Back ends that run on one device."""
