# The default schedule. It is the cosine, but an optimiser that is named by a _target_ keeps a constant rate.
defaults:
  - cosine

_usual_: true
