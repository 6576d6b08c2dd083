"""Turns a model's name into a folder on this machine, downloading only what Baton reads."""

import glob
import os
from pathlib import Path

from baton.common.checkpoints.config import read_config
from baton.common.checkpoints.files import ADAPTER, INDEX, WEIGHTS, indexed_files, weight_files
from baton.common.checkpoints.formats import SETTINGS_FILES
from baton.common.checkpoints.generation import GENERATION_CONFIG
from baton.common.checkpoints.tensors import check_index
from baton.common.checkpoints.tokenizer import RANKED_FILES
from baton.common.errors import UserError

CONFIG_FILES = ["config.json", GENERATION_CONFIG, *SETTINGS_FILES, ADAPTER]
VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", *RANKED_FILES]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


def is_folder(model: str) -> bool:
    return os.path.isdir(os.path.expanduser(model))


def locate(model: str, revision: str | None = None, *, weights: bool = True, is_draft: bool = False) -> Path:
    """A folder is used as it is. A hub id that is complete in the cache is used without asking the hub.

    A drafter needs no tokenizer, and its config is read only beside that of the model.
    """
    local = os.path.expanduser(model)
    if is_folder(model):
        if revision is not None:
            raise UserError(f"--revision applies to a hub id, but {model!r} is a folder.")
        return Path(local).absolute()
    if os.path.exists(local):
        raise UserError(f"{model!r} is a file; name the folder that holds config.json and the safetensors weights.")
    if model.startswith(("/", ".", "~")):
        raise UserError(f"The model folder {model!r} does not exist.")

    folder = _cached(model, revision)
    if folder is not None and (not weights or _complete(folder, is_draft)):
        return folder
    folder = _download(model, revision, [*CONFIG_FILES, *TOKENIZER_FILES, INDEX] if weights else CONFIG_FILES)
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER)):
        raise UserError(f"The model {model!r} has no config.json, so it is not in the Hugging Face format.")
    if weights:
        if not is_draft:
            check_index(folder, read_config(folder))  # refuse an unsupported model before its gigabytes arrive
        # The index may be left from an earlier commit, so the single file is asked for too.
        _download(model, folder.name, [WEIGHTS, *map(glob.escape, indexed_files(folder))])
    return folder


def fetch_configs(model: str, revision: str | None) -> Path:
    """Of the commit that the revision names now. Only with HF_HUB_OFFLINE does the cache decide that."""
    from huggingface_hub import HfApi, constants

    folder = locate(model, revision, weights=False)  # refuses a name that is no hub id
    if not constants.HF_HUB_OFFLINE and folder.name != revision:
        try:
            HfApi().model_info(model, revision=revision)
        except Exception as error:  # a download would fall back on the cache, which has the old weights
            raise UserError(
                f"The hub did not say which commit of {model!r} is the latest ({_cause(error)}); "
                "try again, or name a commit as the revision."
            ) from None
    return _download(model, revision, CONFIG_FILES)


def _cached(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # slow to import, and a folder does not need it
    from huggingface_hub.errors import HFValidationError

    try:
        path = try_to_load_from_cache(model, "config.json", revision=revision)
    except HFValidationError:
        raise UserError(f"The model {model!r} is neither a folder nor a hub id such as owner/name.") from None
    return Path(path).parent if isinstance(path, str) else None


def locate_tokenizer(name: str) -> Path:
    """Unlike a model, a tokenizer needs no config.json."""
    is_hub_id = not (is_folder(name) or name.startswith(("/", ".", "~")))
    folder = _download(name, None, TOKENIZER_FILES) if is_hub_id else Path(name).expanduser()
    if not any((folder / file).is_file() for file in VOCABULARY_FILES):
        raise UserError(f"--tokenizer {name!r} should be a folder or hub id that holds tokenizer.json.")
    return folder


def _complete(folder: Path, is_draft: bool) -> bool:
    """The weights are fetched last, so an interrupted download never passes."""
    has_tokenizer = any((folder / name).is_file() for name in VOCABULARY_FILES)
    return (has_tokenizer or is_draft) and all((folder / name).is_file() for name in weight_files(folder))


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise UserError(f"The model {model!r} is gated; accept its terms on the hub and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"The model {model!r} is neither a folder nor on the hub; check the name, or set HF_TOKEN if it is private."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"The model {model!r} has no revision {revision!r}.") from None
    except Exception as error:  # the hub's client lets through those of its HTTP library, of Xet and of the disk
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"downloading it failed ({_cause(error)})"
        raise UserError(f"The model {model!r} is neither a folder nor complete in the cache, and {reason}.") from None


def _cause(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
