"""Fetches a model's small files from the Hugging Face hub."""

from collections.abc import Collection
from pathlib import Path

_TIMEOUT_S = 5.0


def download(model: str, names: Collection[str]) -> str:
    """Caches those of `names` that the model has. Returns "", or else the error, which leaves cached files usable."""
    from huggingface_hub import hf_hub_download, model_info
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        # `snapshot_download` would not do, as a mirror may name a later commit than it has. Of the calls that list
        # files, only `model_info` fails at once without a network.
        files = model_info(model, timeout=_TIMEOUT_S).siblings or ()
        for name in {each.rfilename for each in files}.intersection(names):
            hf_hub_download(model, name)
    except Exception as error:  # The library's errors share no class.
        return str(error).strip().partition("\n")[0]
    return ""


def is_missing(model: str) -> bool:
    """Returns True only if the hub says that it has no such model, or the name cannot be a model's."""
    from huggingface_hub import model_info
    from huggingface_hub.utils import GatedRepoError, HFValidationError, RepositoryNotFoundError  # type: ignore[attr-defined]

    try:
        model_info(model, timeout=_TIMEOUT_S)
    except Exception as error:
        return isinstance(error, RepositoryNotFoundError | HFValidationError) and not isinstance(error, GatedRepoError)
    return False


def cached(model: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(model, name)
    except ValueError:  # The hub allows no such model name.
        return None
    return Path(path) if isinstance(path, str) else None
