plot: {at: {vz: -0.8, p: 3}}

when_maximal:
  horizon: 3
  validation: {horizon: 3, step: 0.002}  # the paper's protocol
  refine: {step: 0.005, false_safe_cost: 60}
