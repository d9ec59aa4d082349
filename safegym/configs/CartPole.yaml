plot: {at: {v: 0.5}}

when_maximal:
  horizon: 3
  validation: {horizon: 3, step: 0.002}  # the paper's protocol
  refine: {step: 0.005}
