"""A script that prints, as JSON, the tokenizer that transformers builds from a folder.

transformers does not take tokenizer.json as it stands: each tokenizer class rebuilds parts of it, which changes ids.
Asking it is the only way to agree with it, and asking in a short-lived process keeps its memory out of ours.
"""

import json
import sys


def main(folder: str) -> None:
    # transformers would import torch if it found it, which takes seconds and is of no use here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if tokenizer.split_special_tokens:  # the exported form has no place for it
        raise ValueError("its config sets split_special_tokens, which Baton does not support")
    templates = tokenizer.chat_template or {}
    exported = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "templates": {"default": templates} if isinstance(templates, str) else templates,
    }
    print("\n" + json.dumps(exported))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
