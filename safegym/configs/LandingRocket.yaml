horizon: 5
validation: {horizon: 5, step: 0.005}  # the paper's protocol
plot: {at: {vx: 1.5, vz: -3}}

when_maximal:
  refine: {step: 0.0125, false_safe_cost: 20}
