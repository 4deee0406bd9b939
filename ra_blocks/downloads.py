"""Downloads that either match their checksum or leave nothing."""

import hashlib
import http.client
import logging
import urllib.request
from pathlib import Path

from ra_blocks.files import atomic_write

logger = logging.getLogger("ra_blocks")


def download(url: str, target: Path, checksum: str) -> Path:
    """Fetch `url` to `target`. `checksum` is `md5:HEX` or `sha256:HEX`."""
    algorithm, _, expected = str(checksum).partition(":")
    if algorithm not in ("md5", "sha256") or not expected:
        raise ValueError(f"A checksum reads md5:HEX or sha256:HEX, unlike {checksum!r}.")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    logger.info("Downloading %s to %s", url, target)
    try:
        with urllib.request.urlopen(url, timeout=60) as response, atomic_write(target) as file:
            while block := response.read(2**20):
                digest.update(block)
                file.write(block)
            if digest.hexdigest() != expected.lower():
                is_page = response.headers.get_content_type() == "text/html"
                what = (
                    "a web page"
                    if is_page
                    else f"{file.tell():,} bytes with {algorithm} {digest.hexdigest()}"
                )
                raise ValueError(
                    f"{url} gave {what}, not {target.name} with {algorithm} {expected}. Nothing was kept. "
                    "Try again, or fetch the file yourself."
                )
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(
            f"Could not download {url} ({error}). Fetch it yourself and save it as {target}."
        ) from None
    return target
