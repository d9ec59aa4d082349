horizon: 3
validation: {horizon: 3, step: 0.002}  # the paper's protocol
plot: {at: {vz: -0.8, p: 3}}

when_maximal:
  refine: {step: 0.005, false_safe_cost: 60}

when_default:
  reserve: 0.1  # its feet have force to spare
  network: {hidden: [32, 32, 32, 32]}  # as accurate here as a wider one, and quicker to check
  refine: {rounds: 60}
