horizon: 4
validation: {horizon: 4, step: 0.005}  # the paper's protocol
plot: {at: {v: 1, w: -0.5}}

when_maximal:
  refine: {step: 0.0125}
