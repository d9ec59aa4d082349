plot: {at: {vx: 1.5, vz: -3}}

when_maximal:
  horizon: 5
  validation: {horizon: 5, step: 0.005}  # the paper's protocol
  refine: {rounds: 80, step: 0.0125, false_safe_cost: 20}
