"""Finding a whole model in a folder or on the hub, and saying which model it is."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from jaxcp import InputError, note
from jaxcp.checkpoint import Repo
from jaxcp_models import catalog
from jaxcp_models.parts import Part
from jaxcp_models.presets import Family, Preset

_ROLES = {"dit": "DiT", "dit_low": "low-noise expert", "vae": "VAE", "text": "text encoder", "image": "image encoder"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model whose names and shapes have been checked, and whose weights have not been read."""

    preset: Preset  # with this checkpoint's own sizes
    family: Family
    parts: Mapping[str, Part]
    tokenizer: Path


def open_checkpoint(source: str | os.PathLike[str], preset: str | None = None) -> Checkpoint:
    """Open a folder or a hub id. The model is the `preset` given, else what its id, config files or shapes say."""
    asked = catalog.named(preset) if preset else None
    repo = Repo.open(source)
    family = _family(repo)
    tokenizer = next((file for file in family.tokenizers if file in repo.files), None)
    if tokenizer is None:
        raise InputError(f"{repo.name} lacks its tokenizer; add {' or '.join(family.tokenizers)}")
    parts = _parts(repo, family)
    _check_widths(repo, parts)
    chosen, reason = (asked, "--preset") if asked else _identify(repo, family, parts)
    if problem := _mismatch(chosen, parts):
        raise InputError(f"{repo.name} is not a {chosen.name} model: {problem}; complete it, or name another --preset")
    note(f"model {chosen.name}, by its {reason}" if not asked else f"model {chosen.name}, by {reason}")
    dit, vae = parts["dit"].config, parts["vae"].config
    fitted = (dit.dim, dit.layers) == (chosen.dit.dim, chosen.dit.layers)  # TeaCache was fitted to one network
    sizes = {"dit": dit, "time_stride": vae.time_stride, "space_stride": vae.space_stride}
    chosen = dataclasses.replace(chosen, **sizes, teacache=chosen.teacache if fitted or asked else None)
    return Checkpoint(chosen, family, parts, repo.path(tokenizer))


def _has(repo: Repo, family: Family, role: str) -> bool:
    return any(map(repo.shards, family.places[role].original + family.places[role].diffusers))


def _family(repo: Repo) -> Family:
    for family in catalog.FAMILIES:
        if _has(repo, family, "dit"):
            return family
    raise InputError(
        f"{repo.name} holds no DiT that jaxcp knows; give a whole model, in its authors' or diffusers' layout"
    )


def _parts(repo: Repo, family: Family) -> dict[str, Part]:
    def lacks(role: str) -> InputError:
        place = family.places[role]
        return InputError(f"{repo.name} lacks its {_ROLES[role]}; add {place.original[0]} or {place.diffusers[0]}")

    for role in ("vae", "text"):  # before anything large is fetched
        if not _has(repo, family, role):
            raise lacks(role)
    parts: dict[str, Part] = {}
    for role, place in family.places.items():
        if role == "image" and not parts["dit"].config.image_dim:
            continue
        if part := Part.find(place.kind, repo, *place.original, *place.diffusers):
            parts[role] = part
        elif role == "image":
            raise lacks(role)
    return parts


def _check_widths(repo: Repo, parts: Mapping[str, Part]) -> None:
    dit = parts["dit"].config
    widths = {"vae": (parts["vae"].config.channels, dit.out_channels), "text": (parts["text"].config.dim, dit.text_dim)}
    if "image" in parts:
        widths["image"] = parts["image"].config.dim, dit.image_dim
    for role, (gives, takes) in widths.items():
        if gives != takes:
            raise InputError(
                f"the {_ROLES[role]} of {repo.name} gives {gives} channels where the DiT takes {takes}; "
                "use the one that was published with it"
            )
    if parts.get("dit_low", parts["dit"]).config != dit:
        raise InputError(f"the two experts of {repo.name} differ in shape; use a pair that was published together")


def _identify(repo: Repo, family: Family, parts: Mapping[str, Part]) -> tuple[Preset, str]:
    if known := catalog.published_as(repo.hub_id or ""):
        return known, "hub id"
    if (known := catalog.in_path(repo.root.as_posix() if repo.root else "")) and not _mismatch(known, parts):
        return known, "folder's name"
    name, reason = family.guess(repo, parts)
    return catalog.named(name), reason


def _mismatch(preset: Preset, parts: Mapping[str, Part]) -> str | None:
    dit, vae = parts["dit"].config, parts["vae"].config
    if (preset.boundary is not None) != ("dit_low" in parts):
        return "it has two experts" if "dit_low" in parts else "it lacks the low-noise expert"
    channels = dit.out_channels + (vae.time_stride + vae.channels if preset.image == "channels" else 0)
    if dit.in_channels != channels:
        return f"its DiT takes {dit.in_channels} channels, not {channels}"
    if bool(dit.image_dim) != bool(preset.dit.image_dim):
        return f"its DiT takes {'the' if dit.image_dim else 'no'} features of an image encoder"
    return None
