horizon: 4
validation: {horizon: 4, step: 0.01}  # the paper's protocol
