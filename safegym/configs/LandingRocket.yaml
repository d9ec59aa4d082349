horizon: 5
validation: {horizon: 5, step: 0.005}  # the paper's protocol
plot: {at: {vx: 1.5, vz: -3}}

when_maximal:
  refine: {rounds: 80, step: 0.0125, false_safe_cost: 20}

when_default:
  network: {hidden: [32, 32, 32, 32]}  # as accurate here as a wider one, and quicker to check
  refine: {rounds: 60}
