plot: {at: {vx: 1.5}}
