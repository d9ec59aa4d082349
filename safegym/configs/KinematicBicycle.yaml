plot: {at: {psi: 0, v: 12}}

when_maximal:
  horizon: 5
  validation: {horizon: 5, step: 0.01}  # the paper's protocol
  sharp: true
