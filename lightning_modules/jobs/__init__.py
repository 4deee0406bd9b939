"""From a command's overrides to a finished run, evaluation or search.

`ra train` goes through `compose` (overrides to plain values), `config` (values to a checked `TrainConfig`),
`build` (config to data, network, method and trainer) and `train` (fit and score, within a `run_folder`).
"""
