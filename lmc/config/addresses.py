"""How data that lies elsewhere, or in many files, is named."""

import os
import re

from lmc.errors import UserError

# A password before the host, a hub token there, or the query of a signed address. In hf://, @ also starts a revision.
SECRET = re.compile(r"://([^/@]*:.*@|hf_\w+@|.*\?[\w-]+=)|(?<!hf)://[^/]*@")


def is_address(path: object) -> bool:
    return bool(re.match(r"\w+://", str(path)))


def is_pattern(path: str) -> bool:
    """A local file may have such characters in its name."""
    return bool(re.search(r"[*?[]", path)) and not os.path.exists(os.path.expanduser(path))


def refuse_secrets(address: str) -> None:
    """An address is logged and saved with the run, so the message does not repeat this one."""
    if SECRET.search(address):
        raise UserError(
            "An address holds a password, token or signature, which would be logged and saved with the run. Leave that "
            "out, and log in as the store's own tools do: AWS_ACCESS_KEY_ID, gcloud auth or HF_TOKEN."
        )
