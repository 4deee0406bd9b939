# The keys of `ra search`. Without a table, every key of `ra train` sets up the trials.
table: null  # sprint, a CSV file, a folder of runs, or NARes's: cifar10.jsonl, its archive, or nares for the cached download.
choices: null  # The columns of a CSV file that describe the networks, where they cannot be told from its scores.
download: false
url: null
within: {}  # Use only a part of the table, as in +within.D=[5,7,9,11] or +within.W3=[8,10]

space: ra  # For a live search: ra, edge, nares or a YAML file.
params: null  # The most parameters that a network may have, such as 5M.
macs: null
prune: false  # Stop a trial that is behind the median of the earlier ones.

algorithm: gp  # random, local, evolution, bananas or gp. With a table, you can name several, or all.
options: {}  # The algorithm's options, as in +options.population=10
objective: null  # By default, val_pgd20 in NARes's table, and val_fast in a live search.
queries: null  # How many networks to try. By default, 500 with a table and 20 without.

seed: 0
seeds: 1  # With a table: repeat the search with this many seeds, counted from `seed`.
workers: 1  # Processes that share those repeats.
output_dir: null
