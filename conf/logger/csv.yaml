name: csv  # metrics.csv is written whatever the logger.
