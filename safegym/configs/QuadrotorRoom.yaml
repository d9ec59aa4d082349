horizon: 4
plot: {at: {vx: 1.5}}
refine: {rounds: 700, steps: 100, rollouts: 2500}
