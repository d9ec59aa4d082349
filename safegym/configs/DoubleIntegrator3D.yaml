plot: {at: {pz: 0, vx: 1.8}}

when_maximal:
  horizon: 5
  validation: {horizon: 5, step: 0.005}  # the paper's protocol
  sharp: true
  refine: {step: 0.0125, false_safe_cost: 100}  # the paper has no false-safe state here
