plot: {at: {vx: 3.5}}

when_maximal:
  horizon: 4
  validation: {horizon: 4, step: 0.01}  # the paper's protocol
  sharp: true
  refine: {rounds: 150, rollouts: 4000, step: 0.02, false_safe_cost: 5}
