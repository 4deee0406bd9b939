"""ra-blocks beside what a researcher writes today. Run it as `make bench`."""
