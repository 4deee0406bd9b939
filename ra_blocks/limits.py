"""Sizes past any real use. Input beyond them is refused before memory is spent on it."""

MAX_PARAMETERS = 20 * 10**9
MAX_IMAGE_PIXELS = 250 * 10**6
MAX_EXPANDED_BYTES = 16 * 2**30
"""What one archive may unpack to."""

MAX_TEXT_BYTES = 2**30
MAX_YAML_BYTES = 4 * 2**20
MAX_LINE_LENGTH = 2**22
MAX_NESTING = 64
MAX_YAML_VALUES = 10**6
"""Counted with aliases written out."""
