"""From a Hydra config to a finished run or evaluation. Below this package, arguments are plain."""
