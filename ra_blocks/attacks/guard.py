from ra_blocks.core.guard import *  # noqa: F403  FORWARD
