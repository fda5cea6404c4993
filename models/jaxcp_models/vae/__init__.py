"""What every VAE shares: one interface, common layers, and one way to stream a clip through it."""

from jaxcp_models.vae.base import VAE, VAEConfig
from jaxcp_models.vae.stream import decode_chunks, encode_chunks

__all__ = ["VAE", "VAEConfig", "decode_chunks", "encode_chunks"]
