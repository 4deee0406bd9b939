"""`python -m lightning_modules` is `ra`, for launchers such as `torchrun -m`."""

import sys

from lightning_modules.cli import main

if __name__ == "__main__":
    sys.exit(main())
