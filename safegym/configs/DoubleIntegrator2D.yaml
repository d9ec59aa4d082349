plot: {at: {vx: 1.8, vy: 0}}

when_maximal:
  horizon: 5
  validation: {horizon: 5, step: 0.01}  # the paper's protocol
  sharp: true
  network: {hidden: [32, 32, 32, 32, 32, 32]}
