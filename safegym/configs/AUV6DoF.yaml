plot: {at: {v: 1, w: -0.5}}

when_maximal:
  horizon: 4
  validation: {horizon: 4, step: 0.005}  # the paper's protocol
  network: {hidden: [64, 64, 64, 64, 64]}
  train: {weight_decay: 0.02}
  refine: {rounds: 220, rollouts: 4000, step: 0.0125, revisits: 0.25}
