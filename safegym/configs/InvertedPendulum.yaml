when_maximal:
  horizon: 5
  validation: {horizon: 5, step: 0.01}  # the paper's protocol
  train: {sign_weight: 0.9}  # most of its set's edge is a jump in V
  refine: {revisits: 0.35, false_safe_cost: 60}  # the paper has no false-safe state here
