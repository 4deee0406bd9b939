base: ra_wrn_tiny
choices:
  stages: [1]
  width1: [2, 3, 4]
