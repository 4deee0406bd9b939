from ra_blocks.core.checking import *  # noqa: F403  FORWARD
