# Where no schedule is chosen: the cosine, unless the optimiser is named by a _target_.
defaults:
  - cosine

_usual_: true
