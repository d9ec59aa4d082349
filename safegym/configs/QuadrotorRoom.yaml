horizon: 4
plot: {at: {vx: 1.5}}
refine: {rounds: 500, steps: 100, rollouts: 2500}
validation: {floor: false}  # a floor on V would halve the admitted set
