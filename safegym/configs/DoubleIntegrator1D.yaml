when_maximal:
  horizon: 4
  validation: {horizon: 4, step: 0.01}  # the paper's protocol
  sharp: true
  network: {beta: 30}  # a softer residual rounds the set's two tips outwards
  refine: {false_safe_cost: 100}  # the paper has no false-safe state here
