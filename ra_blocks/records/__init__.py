"""What `ra` writes: the names of its files, the meaning of its config keys, reading runs, and export."""
