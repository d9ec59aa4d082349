plot: {at: {dq1: 2, dq2: -3}}

when_maximal:
  horizon: 4
  validation: {horizon: 4, step: 0.005}  # the paper's protocol
  refine: {step: 0.01}
