plot: {at: {psi: 3.14, vr: 1, vp: 1}}

when_maximal:
  horizon: 5
  validation: {horizon: 5, step: 0.005}  # the paper's protocol
  sharp: true
  refine: {step: 0.0125, false_safe_cost: 6}
