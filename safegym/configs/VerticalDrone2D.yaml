when_maximal:
  horizon: 5
  validation: {horizon: 5, step: 0.01}  # the paper's protocol
  sharp: true
  refine: {false_safe_cost: 100}  # the paper has no false-safe state here
