"""What every layer uses: errors, argument checks, files, seeds and devices."""
