"""Tells URLs from paths, and takes their secrets off."""

import re

CHOSEN_VERSION = re.compile(r"^[^?]*\?(?:versionId|versionid|generation)=([^&?]+)$")
"""How a URL of S3, of Azure and of Google's store names one version of an object."""

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_AZURE_CONTAINER = re.compile(r"az://[a-z0-9$-]+@[^/@]+(/|$)")


def is_url(location: str) -> bool:
    return _SCHEME.match(location) is not None


def shown(location: str) -> str:
    """A path as it is, and a URL without its user, password and query.

    The version that a bucket's URL chooses is no secret, and stays.
    """
    if not is_url(location):
        return location
    scheme, _, rest = location.partition("://")
    if scheme.lower() in ("http", "https"):
        rest = re.split(r"[?#]", rest)[0]
    elif not CHOSEN_VERSION.search(rest):
        # Here "?" is a glob's wildcard, unless a parameter follows, as in a pasted signature.
        rest = re.split(r"\?[\w-]+=", rest)[0]
    if _AZURE_CONTAINER.match(location):  # What stands before its "@" is no user.
        return f"{scheme}://{rest}"
    # A secret key often holds a slash, which would otherwise seem to end the host.
    rest = re.sub(r"^[^/:@\[]*:(?![0-9]*/)[^@]*@", "", rest)
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
