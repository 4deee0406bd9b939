"""Files and downloads: written whole or not at all, and read within limits without running code."""
