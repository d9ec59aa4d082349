horizon: 4
plot: {at: {vx: 1.5}}
refine: {rounds: 500, steps: 100, rollouts: 2500}
