horizon: 4
validation: {horizon: 4, step: 0.01}  # the paper's protocol
plot: {at: {vx: 3.5}}

when_maximal:
  refine: {step: 0.02}
